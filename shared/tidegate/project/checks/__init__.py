"""Finds the faults for which `tidegate check` and `tidegate apply` refuse a project."""

from tidegate.project.checks.project import check

__all__ = ["check"]
