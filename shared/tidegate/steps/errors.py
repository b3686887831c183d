"""The failures that Tidegate's own kinds of step raise."""

from tidegate.context import Permanent


class StepFailed(Exception):
    """A failure whose message says it all, so the log needs no traceback."""

    def __init__(self, message: str, *, least_wait: float = 0) -> None:
        super().__init__(message)
        # At least this many seconds must pass before the next attempt.
        self.least_wait = least_wait


class BadInput(StepFailed, Permanent):
    """A failure that is not retried, because the same trigger would fail again."""
