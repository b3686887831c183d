"""The other process, which runs users' steps and never talks to the broker."""
