"""Projects status from the log into SQLite. Whether a trigger runs never depends on it."""
