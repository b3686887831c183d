"""What `check` and `apply` refuse."""

from tidegate.project.checks.project import check

__all__ = ["check"]
