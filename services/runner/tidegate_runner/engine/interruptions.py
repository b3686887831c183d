"""Decides when a strand is halted, and when its cycle in progress is broken into."""

from collections.abc import Iterator, Mapping

from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.engine.orders import Halt, Interrupt, Order
from tidegate_runner.engine.runs import Cause, Run, Strand

# A cycle may have begun just before a halt. After this time, the worker has said so.
SETTLING_SECONDS = 0.025
# Deadlines are looked for no more often than this, since that goes through every strand.
_SCAN_SECONDS = 0.05


class Interruptions:
    def __init__(self, runs: Mapping[str, Run], orders: list[Order]) -> None:
        self._runs = runs
        self._orders = orders
        self._doomed: set[Strand] = set()
        self._scan_at = NEVER

    def strands(self) -> Iterator[Strand]:
        return (strand for run in self._runs.values() for strand in run.strands)

    def sent(self, strand: Strand, now: Moment) -> None:
        strand.began = now.clock
        self._scan_at = min(self._scan_at, now.clock + strand.run.terms.max_runtime)

    def halt(self, strand: Strand, now: Moment) -> None:
        if strand.halted_at is None:
            strand.halted_at = now.clock
            if strand.began is not None and strand.ended + 1 < len(strand.taken):
                self._orders.append(Halt(strand))

    def doom(self, strand: Strand, cause: Cause, seq: int | None, now: Moment) -> None:
        """Has the cycle for `seq` interrupted, or whichever is in progress."""
        self.halt(strand, now)
        if not (strand.doom and strand.doom[0] is Cause.CANCELLED):
            strand.doom = (cause, seq)
        self._doomed.add(strand)

    def watch(self, now: Moment) -> None:
        if now.clock >= self._scan_at:
            self._scan(now)
        for strand in list(self._doomed):
            current = strand.current
            if current is None or strand.cause or strand not in strand.run.strands:
                self._doomed.discard(strand)
            elif strand.doom and now.clock >= self._fires_at(strand):
                self._doomed.discard(strand)
                (cause, seq), strand.doom = strand.doom, None
                if seq in (None, current.seq):
                    strand.cause = cause
                    self._orders.append(Interrupt(strand, cause))

    def _scan(self, now: Moment) -> None:
        self._scan_at = NEVER
        for strand in self.strands():
            if strand.began is not None and (current := strand.current) and not strand.cause:
                deadline = strand.began + strand.run.terms.max_runtime
                if deadline <= now.clock:
                    self.doom(strand, Cause.OVERTIME, current.seq, now)
                self._scan_at = min(self._scan_at, max(deadline, now.clock + _SCAN_SECONDS))

    @staticmethod
    def _fires_at(strand: Strand) -> float:
        if strand.began is None or strand.halted_at is None:
            return NEVER
        is_last = strand.ended + 1 == len(strand.taken)
        is_aimed = strand.doom is not None and strand.doom[1] is not None
        return strand.halted_at + SETTLING_SECONDS if is_aimed and not is_last else 0

    @property
    def wakes_at(self) -> float:
        scan = self._scan_at if self._runs else NEVER
        return min(scan, *map(self._fires_at, self._doomed)) if self._doomed else scan
