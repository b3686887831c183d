"""Stores what cycles add to their journals, for all lanes of a runner in one write.

While a cycle is in progress its entries go to its lane's subject, where only a takeover reads them.
If it ends without success they go to a subject of the trigger's own, where its next attempt does.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from tidegate.basics.units import KIB, MIB
from tidegate.model import subjects
from tidegate.model.events import Journal, StepsJournalled
from tidegate.model.subjects import Lane
from tidegate.store import journals
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_runner.engine.recorder import SHARING_SECONDS
from tidegate_runner.pool.worker_process import WorkerProcess

# In base64, this and one more whole journal fit an event.
_BYTES_PER_EVENT = 128 * KIB
_EVENTS_PER_BATCH, _BYTES_PER_BATCH = 500, 4 * MIB
_Place = tuple[Lane, str]
_Append = tuple[str, StepsJournalled]


class Journals:
    def __init__(self, log: Log, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        self._log = log
        self._spawn = spawn
        self._new: dict[_Place, dict[int, Journal]] = {}
        self._kept: list[_Append] = []
        self._workers: set[WorkerProcess] = set()
        self._writing = asyncio.Lock()
        self._is_due = False
        # This counts the journals that have been handed to `keep` and are not stored yet.
        self._owed = 0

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
        event = StepsJournalled(queue, {seq: entries})
        self._kept.append((subjects.kept_journal(lane.flow_id, seq), event))
        self._owed += 1

    async def all_kept(self) -> None:
        """A failure is recorded only after its journal, or a takeover would find neither."""
        if self._owed:
            await self._write()

    async def load(self, flow_id: str, seq: int) -> Journal:
        await self.all_kept()
        return await persist("read a journal", lambda: journals.load(self._log, flow_id, seq))

    async def _write_soon(self) -> None:
        await asyncio.sleep(SHARING_SECONDS)
        self._is_due = False
        await self._write()

    async def _write(self) -> None:
        # A lane that is given up cancels its tasks, which must not cost other lanes their entries.
        await asyncio.shield(asyncio.ensure_future(self._write_all()))

    async def _write_all(self) -> None:
        async with self._writing:
            counts = {worker: worker.noted for worker in self._workers}
            kept, events = len(self._kept), [*self._kept, *_in_events(self._new)]
            self._new, self._kept, self._workers = {}, [], set()
            for batch in _in_batches(events):
                await self._store(batch)
            self._owed -= kept
            for worker, count in counts.items():
                worker.counts.stored = count

    async def _store(self, events: list[_Append]) -> None:
        append = partial(self._log.append_together, *((*one, None) for one in events))
        await persist("store a journal", append, holds_triggers=True)


def _size(entries: Journal) -> int:
    return sum(len(name) + len(data) + 30 for name, data in entries.items())


def _in_batches(events: list[_Append]) -> Iterator[list[_Append]]:
    batch, size = list[_Append](), 0
    for append in events:
        batch.append(append)
        size += sum(map(_size, append[1].journals.values()))
        if size >= _BYTES_PER_BATCH or len(batch) == _EVENTS_PER_BATCH or append is events[-1]:
            yield batch
            batch, size = [], 0


def _in_events(new: dict[_Place, dict[int, Journal]]) -> Iterator[_Append]:
    for (lane, queue), by_seq in new.items():
        part, size = dict[int, Journal](), 0
        for left, (seq, entries) in enumerate(by_seq.items(), 1 - len(by_seq)):
            part[seq] = entries
            size += _size(entries)
            if size >= _BYTES_PER_EVENT or not left:
                yield lane.journal, StepsJournalled(queue, part)
                part, size = {}, 0
