"""Defines what a gateway asks a runner about a key's state, which only a lane's owner changes."""

from msgspec import Struct

from tidegate.model.subjects import Lane

# A change waits this long for the key's cycle in progress to end.
PATIENCE_SECONDS = 10.0


class StateRequest(Struct):
    lane: Lane
    key: str
    # Without this, the state is only read. An empty one removes it.
    new: bytes | None = None


class StateAnswer(Struct):
    state: bytes | None = None
    # Without a state, this other runner has the lane, or else the key's cycle has not ended.
    owner: str | None = None
