"""The worker: a child process of the runner that runs users' steps, away from the broker."""
