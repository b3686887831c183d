"""Stores what cycles add to their journals, for all lanes of a runner in one write.

While a cycle is in progress its entries go to its lane's subject, where only a takeover reads them.
If it ends without success they go to a subject of the trigger's own, where its next attempt does.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from tidegate.basics.batches import in_batches
from tidegate.model import journal_events, subjects
from tidegate.model.events import Journal, StepsJournalled
from tidegate.model.subjects import Lane
from tidegate.store import journals
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_runner.engine.recorder import SHARING_SECONDS
from tidegate_runner.pool.worker_process import WorkerProcess


class Journals:
    def __init__(self, log: Log, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        self._log = log
        self._spawn = spawn
        self._new: dict[tuple[Lane, str], dict[int, Journal]] = {}
        self._kept: list[tuple[str, StepsJournalled]] = []
        self._workers: set[WorkerProcess] = set()
        self._writing = asyncio.Lock()
        self._is_due = False
        # These lanes have handed a journal to `keep` that has yet to be written, or is being so.
        self._owed, self._in_flight = set[Lane](), set[Lane]()

    def add(self, lane: Lane, queue: str, seq: int, entries: Journal) -> None:
        self._new.setdefault((lane, queue), {}).setdefault(seq, {}).update(entries)

    def heard(self, worker: WorkerProcess) -> None:
        """Call it for every `Noted`, because the worker waits for their count."""
        worker.noted += 1
        self._workers.add(worker)
        if not self._is_due:
            self._is_due = True
            self._spawn(self._write_soon())

    def drop(self, lane: Lane, queue: str, seq: int) -> None:
        """The trigger's outcome will say it all, so what is not stored yet need never be."""
        self._new.get((lane, queue), {}).pop(seq, None)

    def keep(self, lane: Lane, queue: str, seq: int, entries: Journal) -> None:
        subject = subjects.kept_journal(lane.flow_id, seq)
        self._kept += ((subject, event) for event in journal_events.of(queue, {seq: entries}))
        self._owed.add(lane)

    async def all_kept(self, lane: Lane) -> None:
        """A failure is recorded only after its journal, or a takeover would find neither."""
        if lane in self._owed or lane in self._in_flight:
            await self._write()

    async def load(self, lane: Lane, seqs: list[int]) -> Journal:
        await self.all_kept(lane)
        return await persist(
            "read a journal", partial(journals.load, self._log, lane.flow_id, *seqs)
        )

    async def _write_soon(self) -> None:
        await asyncio.sleep(SHARING_SECONDS)
        self._is_due = False
        await self._write()

    async def _write(self) -> None:
        # A lane that is given up cancels its tasks, which must not cost other lanes their entries.
        await asyncio.shield(self._write_all())

    async def _write_all(self) -> None:
        async with self._writing:
            counts = {worker: worker.noted for worker in self._workers}
            events = self._kept
            for (lane, queue), by_seq in self._new.items():
                events += ((lane.journal, event) for event in journal_events.of(queue, by_seq))
            self._in_flight, self._owed = self._owed, set()
            self._new, self._kept, self._workers = {}, [], set()
            for batch in in_batches(events, _size):
                append = partial(self._log.append_together, *((*one, None) for one in batch))
                await persist("store a journal", append, holds_triggers=True)
            self._in_flight = set()
            for worker, count in counts.items():
                worker.counts.stored = count


def _size(append: tuple[str, StepsJournalled]) -> int:
    return sum(len(data) for journal in append[1].journals.values() for data in journal.values())
