"""What step code imports. The services import the submodules."""

from tidegate.context import Context, Trigger

__all__ = ["Context", "Trigger"]
