"""Defines the failures that Tidegate's own kinds of step raise."""

from tidegate.context import Permanent


class StepFailed(Exception):
    """A failure whose message says it all, so the log needs no traceback."""

    def __init__(self, message: str, *, least_wait: float = 0) -> None:
        super().__init__(message)
        # At least this many seconds must pass before the next attempt.
        self.least_wait = least_wait


class BadInput(StepFailed, Permanent):
    """A failure that is not retried, because the same trigger would fail again."""


class NotKept(ValueError):
    """A value cannot be stored. The message lacks a subject, as in "is not JSON"."""

    def __init__(self, message: str, subject: str = "") -> None:
        super().__init__(message)
        self._subject = subject

    def about(self, subject: str) -> str:
        return f"{self._subject or subject} {self}"
