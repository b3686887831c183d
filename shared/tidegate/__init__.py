"""Exports the names that a user's step code imports. The services import the submodules."""

from tidegate.context import Context, Permanent, Trigger

__all__ = ["Context", "Permanent", "Trigger"]
