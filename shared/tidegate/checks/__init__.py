"""What `check` and `apply` refuse."""

from tidegate.checks.project import check

__all__ = ["check"]
