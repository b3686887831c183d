"""Keeps some of a window's triggers in memory, by their sequences, and counts their bytes."""

from tidegate.basics.units import KIB, MIB
from tidegate.model.events import TriggerEvent

# Past this many bytes, only the first trigger of a key is kept in memory.
CACHE_BYTES = 8 * MIB
_OVERHEAD = KIB


class Bodies(dict[int, TriggerEvent]):
    __slots__ = ("bytes",)

    def __init__(self) -> None:
        self.bytes = 0

    def keep(self, seq: int, trigger: TriggerEvent) -> None:
        self[seq] = trigger
        self.bytes += len(trigger.body) + _OVERHEAD

    def drop(self, seq: int) -> None:
        if trigger := self.pop(seq, None):
            self.bytes -= len(trigger.body) + _OVERHEAD
