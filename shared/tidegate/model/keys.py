"""Names keys, and tells from a lane's unfinished keys whether a trigger is final."""

import hashlib
from collections.abc import Mapping

from tidegate.model.events import TriggerEvent, Unfinished

# A flow is deactivated at this many held keys, since the cause is then hardly in their triggers.
MAX_HELD = 1000
# While this many keys wait for a retry, a flow takes no new key.
MAX_RETRYING = 10_000
# Deliveries without the key share this one.
NONE = "none"
_SHORT = 8


def hashed(text: str) -> tuple[int, str]:
    """Returns a trigger's `key` and `key_tail` for the key's value."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:4]), digest[4:16].hex()


def of_value(text: str) -> str:
    head, tail = hashed(text)
    return f"{head:08x}{tail}"


def of(trigger: TriggerEvent) -> str:
    return f"{trigger.key:08x}{trigger.key_tail}" if trigger.key or trigger.key_tail else NONE


def short(key: str) -> str:
    """Format 1 stored only this much of a hash. While such a key waits, it stands for the whole."""
    return key[:_SHORT]


def single(seq: int) -> str:
    """Names a key that only one trigger has, as each has in a queue without keys."""
    return f"#{seq}"


def is_single(name: str) -> bool:
    return name[0] == "#"


def names(seq: int, key: str) -> tuple[str, str, str]:
    """Returns each name under which a trigger can be unfinished."""
    return single(seq), short(key), key


def is_unfinished(table: Mapping[str, Unfinished], seq: int, key: str) -> bool:
    """Decides for a trigger between its flow's place and what the lane has read."""
    entries = filter(None, map(table.get, names(seq, key)))
    return any(entry.seq <= seq <= entry.last for entry in entries)


def share(total: int, lanes: int, lane: int) -> int:
    """Returns one lane's part of a flow's limit."""
    return max(total // lanes + (lane < total % lanes), 1)
