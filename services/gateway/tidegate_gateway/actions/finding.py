"""Finds triggers by the filter. Text is looked for in the log itself, newest first."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import islice
from typing import NamedTuple

from tidegate.basics.errors import Fault, Invalid
from tidegate.basics.ranges import END
from tidegate.bodies.text_search import Needle
from tidegate.model.events import TriggerEvent
from tidegate.replies import Page, TriggerStatus
from tidegate.store import streams
from tidegate.store.log import Log
from tidegate.store.objects import Gone, Objects
from tidegate_gateway.actions.replays import stored_trigger
from tidegate_gateway.projection import search, triggers
from tidegate_gateway.projection.filters import Filter
from tidegate_gateway.projection.reader import Projection
from tidegate_gateway.projection.snapshot import Snapshot

PAGE_SECONDS, WHOLE_SECONDS = 2.0, 75.0
_LISTED, _READ = 2000, 250
_CANDIDATES = (
    "SELECT seq, triggers.id, seq > queues.purged AND triggers.purged IS NULL,"
    " (SELECT group_concat(error, char(10)) FROM triggers AS leg"
    " CROSS JOIN cycles USING (seq) WHERE leg.id = triggers.id),"
    " EXISTS (SELECT 1 FROM cycles WHERE cycles.seq = triggers.seq"
    " AND (parked = 1 OR status = 'SCHEDULED'))"
    " FROM json_each(?) CROSS JOIN triggers ON seq = value JOIN queues ON queue = queues.id"
    " WHERE seq NOT IN (SELECT seq FROM erased) ORDER BY seq DESC"
)


class _Candidate(NamedTuple):
    seq: int
    id: str
    is_stored: bool
    errors: str | None
    # Parking or a pause may have kept a copy of it.
    has_copy: bool


class Finder:
    def __init__(self, log: Log, projection: Projection) -> None:
        self._log = log
        self._projection = projection

    async def page(self, wanted: Filter, text: str, before: int, limit: int) -> Page[TriggerStatus]:
        """A page can be short, or empty, and still have a `next`."""
        items, deadline = list[TriggerStatus](), time.monotonic() + PAGE_SECONDS
        await self._projection.catch_up()
        async with contextlib.aclosing(self._scan(wanted, Needle(text), before)) as scan:
            async for hits, reached in scan:
                for seq, trigger in await self._matching(wanted, hits, limit - len(items)):
                    items.append(trigger)
                    if len(items) == limit:
                        return Page(items, str(seq))
                if time.monotonic() > deadline:
                    return Page(items, str(reached))
        return Page(items, None)

    async def _matching(
        self, wanted: Filter, seqs: list[int], most: int
    ) -> list[tuple[int, TriggerStatus]]:
        def read(view: Snapshot) -> list[tuple[int, TriggerStatus]]:
            return [(s, one.status) for s, one in islice(search.among(view, wanted, seqs), most)]

        return await asyncio.to_thread(self._projection.read, read) if seqs else []

    async def every(self, wanted: Filter, text: str, ids: list[str] | None) -> list[int]:
        """Returns the sequences of all candidates that hold the text, or of those among `ids`."""
        found, needle, deadline = list[int](), Needle(text), time.monotonic() + WHOLE_SECONDS
        async for hits, _ in self._scan(wanted, needle, END, ids):
            found += hits
            if time.monotonic() > deadline:
                why = "there are too many bodies to look through; narrow it with since and until"
                raise Invalid([Fault("q", why)])
        return found

    async def _scan(
        self, wanted: Filter, needle: Needle, before: int, ids: list[str] | None = None
    ) -> AsyncGenerator[tuple[list[int], int], None]:
        """Yields the sequences that hold the text, with the one down to which it has looked."""

        def listed(view: Snapshot) -> tuple[list[int], list[_Candidate]]:
            if ids is None:
                seqs = list(islice(search.candidates(view, wanted, before), _LISTED))
            else:
                seqs = [seq for seq in triggers.seqs_of(view, ids) if seq < before]
            return seqs, list(map(_Candidate._make, view.db.execute(_CANDIDATES, (str(seqs),))))

        while True:
            seqs, candidates = await asyncio.to_thread(self._projection.read, listed)
            if not seqs:
                return
            for start in range(0, len(candidates), _READ):
                async for news in self._look_into(candidates[start : start + _READ], needle):
                    yield news
            yield [], (before := min(seqs))

    async def _look_into(
        self, some: list[_Candidate], needle: Needle
    ) -> AsyncIterator[tuple[list[int], int]]:
        stored = [one.seq for one in some if one.is_stored]
        entries, hits = await self._log.each_at(streams.TRIGGERS, stored), []
        for one in some:
            entry = entries.get(one.seq)
            event = entry.decode() if entry else await self._copy(one) if one.has_copy else None
            if one.errors and needle.is_in_text(one.errors):
                hits.append(one.seq)
            elif isinstance(event, TriggerEvent):
                is_large = event.object is not None
                if _is_in(event, event.body, needle) or (
                    is_large and await self._is_in_large(event, needle)
                ):
                    hits.append(one.seq)
                if is_large:
                    # That may have taken long, so the caller gets to look at its clock.
                    yield hits, one.seq
                    hits = []
        yield hits, some[-1].seq

    async def _copy(self, one: _Candidate) -> TriggerEvent | None:
        where = self._projection.read(lambda view: triggers.whereabouts(view, one.id))
        with contextlib.suppress(Gone):
            return await stored_trigger(self._log, where) if where else None
        return None

    async def _is_in_large(self, event: TriggerEvent, needle: Needle) -> bool:
        with contextlib.suppress(Gone):
            body = await Objects(self._log).get(event.object or "")
            return await asyncio.to_thread(_is_in, event, body, needle)
        return False


def _is_in(event: TriggerEvent, body: bytes, needle: Needle) -> bool:
    """A sender that uses GET has its content in the query."""
    if event.query and needle.is_in_text(event.query):
        return True
    return needle.is_in_body(event.content_type, body)
