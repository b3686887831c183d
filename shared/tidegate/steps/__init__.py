"""One cycle, and each kind of step."""
