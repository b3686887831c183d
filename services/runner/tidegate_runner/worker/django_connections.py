"""Does for a cycle what Django does for a request, if the project's steps use it."""

import contextlib
import sys


def in_use() -> bool:
    return "django.db" in sys.modules


def close_old() -> None:
    """Closes this thread's database connections that are broken or past their age."""
    # If Django is not set up, or the database is away, the step will say so itself.
    with contextlib.suppress(Exception):
        sys.modules["django.db"].close_old_connections()
