"""Status, projected from the log into SQLite. No decision rests on it."""
