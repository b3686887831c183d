"""Defines what all events share."""

from tidegate.project.definitions import Record

# Places map each queue's subject to the sequence of the last trigger that has been dealt with.
Places = dict[str, int]
# A journal maps the name of each thing that has been done to its result. An empty one undoes that.
Journal = dict[str, bytes]


class Event(Record, frozen=True):
    """An event's class name is its CloudEvents type."""
