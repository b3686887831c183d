"""Appends to the event log and reads it.

Reads of several messages use direct gets, which a follower may answer. What it gives is right, but
it may lack the newest messages, so only the stream's leader is believed that there are no more.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from math import inf
from typing import Any, NamedTuple, TypeVar

import msgspec
import nats.errors
from nats.aio.client import Client

from tidegate.basics.ids import short_id
from tidegate.basics.units import KIB, MIB
from tidegate.model import cloudevents, subjects
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import Event, TriggerEvent
from tidegate.store import errors, jetstream
from tidegate.store.errors import CannotRead, NotDone, Unavailable
from tidegate.store.requester import Headers, Message, Requester
from tidegate.store.troubles import persist

E = TypeVar("E", bound=Event)

TIMEOUT = 2.0
_HEADER_ROOM = KIB
_READ_BYTES = 2 * MIB
_SPARSE_BATCH = 8
# The answers to so many stay well below what the broker buffers for one client.
_GETS_AT_ONCE = 250
# One read lets the broker scan about this many sequences, which takes it up to 40 ms.
_SCANNED_PER_READ = 80_000
_IDLE_POLL = 2.0
_REPLICATION_PAUSE = 0.02


class Entry(NamedTuple):
    seq: int
    subject: str
    data: bytes

    def decode(self) -> Event | Unreadable | None:
        return cloudevents.decode(self.data)

    def decode_without_body(self) -> Event | Unreadable | None:
        return cloudevents.decode(cloudevents.without_body(self.data))

    def expect(self, kind: type[E]) -> E:
        event = self.decode()
        if isinstance(event, kind):
            return event
        cause = event.cause if isinstance(event, Unreadable) else f"it is no {kind.__name__}"
        advice = "delete that event, or restore a backup; see the docs on a damaged log"
        if issubclass(kind, TriggerEvent):
            advice = "`tidegate discard` the oldest trigger of that queue, and the others go on"
        raise CannotRead(self.subject, self.seq, cause, advice)


class Log:
    def __init__(self, service: str) -> None:
        self._service = service
        self._attached: tuple[Client, Requester] | None = None
        # This holds the highest sequence seen in each stream, to notice if the broker loses events.
        self.seen: dict[str, int] = {}
        # These streams were last seen with one copy, so their direct gets come from the leader.
        self.unreplicated: set[str] = set()
        self.unanswered = asyncio.Event()
        # `write_errors.watch` sets this once it knows why the broker leaves writes unanswered.
        self.write_error: str | None = None

    async def attach(self, client: Client) -> None:
        """Starts to use a connection. Before that, every call raises NotDone."""
        requester = Requester(client)
        await requester.open()
        self._attached = (client, requester)

    def share(self, other: "Log | None") -> None:
        """Uses the other log's connection from now on. With None, every call raises NotDone."""
        self._attached = other._attached if other else None

    @property
    def client(self) -> Client:
        return self._connected()[0]

    @property
    def max_payload(self) -> int:
        """Gives the broker's limit, which stays known while it is away."""
        return self._attached[0].max_payload if self._attached else MIB

    def _connected(self) -> tuple[Client, Requester]:
        if self._attached is None or not self._attached[0].is_connected:
            raise NotDone(self.write_error or "the broker is not connected")
        return self._attached

    def no_answer(self) -> Unavailable:
        self.unanswered.set()
        return Unavailable(self.write_error or "the broker did not answer")

    def encode(self, event: Event) -> bytes:
        return cloudevents.encode(event, self._service)

    async def append(
        self, subject: str, event: Event, *, after: int | None = None, revision: int | None = None
    ) -> int:
        """`after` is the expected last sequence of the subject, `revision` that of the stream."""
        headers = {} if after is None else guard(after)
        if revision is not None:
            headers["Nats-Expected-Last-Sequence"] = str(revision)
        return await self.store(subject, self.encode(event), headers)

    async def store(
        self, subject: str, data: bytes, headers: Headers | None = None, timeout: float = TIMEOUT
    ) -> int:
        self._check_size(data)
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._stored(await self._ask(Message(subject, data, headers), timeout))
            except errors.InProcess:
                await asyncio.sleep(_REPLICATION_PAUSE)
                if (timeout := deadline - time.monotonic()) <= 0:
                    raise

    async def append_together(self, *appends: tuple[str, Event, int | None]) -> int:
        """Stores (subject, event, `after`) triples atomically, and returns the last sequence."""
        messages = [
            Message(subject, self.encode(event), None if after is None else guard(after))
            for subject, event, after in appends
        ]
        # One message costs one sync, and a batch several.
        if len(messages) == 1:
            return await self.store(*messages[0])
        return await self.store_batch(messages)

    async def store_batch(self, messages: Sequence[Message], timeout: float = TIMEOUT) -> int:
        """Stores all of the messages or none, and returns the sequence of the last one."""
        return await self._commit(short_id(), messages, 1, timeout)

    async def open_batch(self, first: Message, timeout: float) -> str:
        """Opens a batch with one message. That is the slow part, and more can join meanwhile."""
        self._check_size(first.data)
        batch = short_id()
        try:
            if refusal := await self._ask(_in_batch(first, batch, 1), timeout, empty=True):
                jetstream.checked(refusal)
        except Unavailable as error:
            raise NotDone(str(error)) from error
        return batch

    async def commit_batch(self, batch: str, rest: Sequence[Message], timeout: float) -> int:
        return await self._commit(batch, rest, 2, timeout)

    async def _commit(
        self, batch: str, messages: Sequence[Message], number: int, timeout: float
    ) -> int:
        self._check_size(max((message.data for message in messages), key=len))
        *middle, last = (_in_batch(m, batch, place) for place, m in enumerate(messages, number))
        await self._connected()[1].send_ahead(middle)
        commit = (last.headers or {}) | {"Nats-Batch-Commit": "1"}
        return self._stored(await self._ask(last._replace(headers=commit), timeout))

    def _stored(self, answer: bytes) -> int:
        return self._note_seq(*jetstream.stored(answer))

    def _note_seq(self, stream: str, seq: int) -> int:
        self.seen[stream] = max(seq, self.seen.get(stream, 0))
        return seq

    async def at(self, stream: str, seq: int) -> Entry | None:
        return await self._get(stream, {"seq": seq})

    async def each_at(self, stream: str, seqs: Sequence[int]) -> dict[int, Entry | None]:
        """Reads many single messages. Only the leader is believed that one of them is gone."""
        found: dict[int, Entry | None] = {}
        for start in range(0, len(seqs), _GETS_AT_ONCE):
            some = seqs[start : start + _GETS_AT_ONCE]
            found |= {entry.seq: entry for entry in await self._direct_each(stream, some)}
            if missing := [seq for seq in some if seq not in found]:
                entries = await asyncio.gather(*(self.at(stream, seq) for seq in missing))
                found |= zip(missing, entries, strict=True)
        return {seq: found[seq] for seq in seqs}

    async def _direct_each(self, stream: str, seqs: Sequence[int]) -> list[Entry]:
        if (span := max(seqs) - min(seqs) + 1) == len(seqs):
            return (await self._prefetch(stream, ">", min(seqs) - 1, span, inf))[0]
        queries, subject = [b'{"seq":%d}' % seq for seq in seqs], f"$JS.API.DIRECT.GET.{stream}"
        with errors.as_unavailable():
            answers = await self._connected()[1].ask_each(subject, queries, TIMEOUT)
        return list(map(Entry._make, jetstream.single_reads(answers)))

    async def with_headers(self, stream: str, seq: int) -> jetstream.Found | None:
        return await self._find(stream, {"seq": seq})

    async def last(self, stream: str, subject: str) -> Entry | None:
        return await self._get(stream, {"last_by_subj": subject})

    async def next(self, stream: str, subject: str, after: int) -> Entry | None:
        return await self._get(stream, _next_query(subject, after))

    async def read(self, stream: str, subject: str, after: int, limit: int) -> list[Entry]:
        """May return fewer than `limit` entries, but none only if the leader has no more."""
        return (await self.read_on(stream, subject, after, limit))[0]

    async def read_on(
        self, stream: str, subject: str, after: int, limit: int, spacing: float = inf
    ) -> tuple[list[Entry], bool]:
        """Also tells whether there may be more. `spacing` is what `spacing_of` last gave."""
        entries, more = await self._prefetch(stream, subject, after, limit, spacing)
        if stream in self.unreplicated and not more:
            return entries, False
        if not entries and (first := await self.next(stream, subject, after)):
            entries = [first]
        return entries, bool(entries)

    async def read_all(self, stream: str, subject: str, after: int = 0) -> AsyncIterator[Entry]:
        more, spacing = True, inf
        while more:
            entries, more = await self.read_on(stream, subject, after, 100, spacing)
            for entry in entries:
                yield entry
            spacing, after = spacing_of(after, entries), entries[-1].seq if entries else after

    async def _prefetch(
        self, stream: str, subject: str, after: int, limit: int, spacing: float
    ) -> tuple[list[Entry], bool]:
        # A large read of a sparse subject stalls every publisher, so its size follows the spacing.
        entries: list[Entry] = []
        more = True
        while more and (room := limit - len(entries)) > 0:
            fitting = max(int(_SCANNED_PER_READ / spacing), _SPARSE_BATCH)
            batch = room if subject == ">" else min(room, fitting)
            found, more = await self._direct(stream, subject, after, batch)
            entries += found
            if not found or sum(len(e.data) for e in entries) > 4 * _READ_BYTES:
                break
            spacing, after = spacing_of(after, found), found[-1].seq
        return entries, more

    async def follow(
        self, stream: str, after: int, limit: int, subject: str = ">"
    ) -> AsyncIterator[tuple[list[Entry], int]]:
        """Yields new entries for ever, through outages, with the sequence read up to."""
        end = None

        async def read_on() -> tuple[list[Entry], int] | None:
            nonlocal end
            end = await self.end(stream) if end is None else end
            if entries := await self.read(stream, subject, after, limit):
                return entries, entries[-1].seq
            if end > after:
                # What lay before the end was purged or has other subjects.
                return [], end
            end = end if await self.wait(stream, after, subject) else None
            return None

        while True:
            if news := await persist("follow the log", read_on):
                after = news[1]
                yield news

    async def wait(self, stream: str, after: int, subject: str = ">") -> bool:
        """Waits briefly for a message past the sequence `after`, and returns whether one came."""
        # This uses no consumer, which would have to be watched and rebuilt after broker restarts.
        with errors.as_unavailable(), contextlib.suppress(TimeoutError):
            announced = await self.client.subscribe(subjects.stored(stream, subject))
            try:
                await announced.unsubscribe(limit=1)
                if await self.next(stream, subject, after) is None:
                    await announced.next_msg(_IDLE_POLL)
            finally:
                with contextlib.suppress(nats.errors.Error):
                    await announced.unsubscribe()
            return True
        return False

    async def info(self, stream: str, **options: Any) -> jetstream.StreamInfo:
        answer = await self._api(f"STREAM.INFO.{stream}", options)
        jetstream.checked(answer)
        info = msgspec.json.decode(answer, type=jetstream.StreamInfo)
        alone = info.config.num_replicas == 1
        (self.unreplicated.add if alone else self.unreplicated.discard)(stream)
        return info

    async def purge(
        self, stream: str, until: int, subject: str | None = None, timeout: float = 60
    ) -> None:
        """Deletes up to and including `until`. The broker reads a `seq` of 0 or 1 as "all"."""
        if until > 0:
            query = {"seq": until + 1} | ({"filter": subject} if subject else {})
            jetstream.checked(await self._api(f"STREAM.PURGE.{stream}", query, timeout))

    async def delete(self, stream: str, seq: int, *, erase: bool = False) -> None:
        """Deletes one message, which may be gone already. Purges take only a subject's oldest."""
        query = {"seq": seq, "no_erase": not erase}
        try:
            jetstream.checked(await self._api(f"STREAM.MSG.DELETE.{stream}", query))
        except NotDone:
            if await self.at(stream, seq):
                raise

    async def last_before(self, stream: str, moment: datetime) -> int:
        """Finds the last sequence that was stored before `moment`, by binary search."""
        state = (await self.info(stream)).state
        low, high = state.first_seq - 1, state.last_seq
        while low < high:
            middle = (low + high + 1) // 2
            found = await self._find(stream, _next_query(">", middle - 1))
            if found and found.time < moment:
                low = min(found.seq, high)
            else:
                high = middle - 1
        return max(low, 0)

    async def end(self, stream: str) -> int:
        return (await self.info(stream)).state.last_seq

    async def counts(self, stream: str, pattern: str) -> dict[str, int]:
        """Returns how many messages each matching subject holds."""
        counts: dict[str, int] = {}
        while True:
            page = await self.info(stream, subjects_filter=pattern, offset=len(counts))
            counts |= page.state.subjects
            if not page.state.subjects or len(counts) >= page.total:
                return counts

    def _check_size(self, data: bytes) -> None:
        # nats-py checks the body alone, and the broker closes for good on an oversized message.
        if len(data) + _HEADER_ROOM > self.client.max_payload:
            raise NotDone(f"an event of {len(data)} bytes is over the broker's max_payload")

    async def _get(self, stream: str, query: dict[str, Any]) -> Entry | None:
        found = await self._find(stream, query)
        return (
            Entry(self._note_seq(stream, found.seq), found.subject, found.data) if found else None
        )

    async def _find(self, stream: str, query: dict[str, Any]) -> jetstream.Found | None:
        return jetstream.checked(await self._api(f"STREAM.MSG.GET.{stream}", query)).message

    async def _api(self, call: str, query: dict[str, Any], timeout: float = TIMEOUT) -> bytes:
        return await self._ask(Message(f"$JS.API.{call}", msgspec.json.encode(query)), timeout)

    async def _ask(self, message: Message, timeout: float, *, empty: bool = False) -> bytes:
        try:
            return await self._connected()[1].ask(message, timeout, empty=empty)
        except nats.errors.NoRespondersError as error:
            raise NotDone("the broker's streams are not ready") from error
        except nats.errors.Error as error:
            raise self.no_answer() from error

    async def _direct(
        self, stream: str, subject: str, after: int, batch: int
    ) -> tuple[list[Entry], bool]:
        query = _next_query(subject, after) | {"batch": batch, "max_bytes": _READ_BYTES}
        request = Message(f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode(query))
        try:
            replies = await self._connected()[1].ask_many(request, TIMEOUT)
        except nats.errors.Error as error:
            raise self.no_answer() from error
        found, more = jetstream.batch_read(replies)
        self._note_seq(stream, found[-1][0] if found else 0)
        return list(map(Entry._make, found)), more


def guard(after: int) -> Headers:
    return {"Nats-Expected-Last-Subject-Sequence": str(after)}


def unique(key: str) -> Headers:
    """Makes a second message with this key, within the dedupe window, a Duplicate."""
    return {"Nats-Msg-Id": key}


def _next_query(subject: str, after: int) -> dict[str, Any]:
    return {"seq": after + 1, "next_by_subj": subject}


def spacing_of(after: int, read: Sequence[Entry]) -> float:
    """Returns how far apart the subject's messages lie, or infinity if too few were read to say."""
    return (read[-1].seq - after) / len(read) if len(read) >= _SPARSE_BATCH // 2 else inf


def _in_batch(message: Message, batch: str, place: int) -> Message:
    subject, data, own = message
    headers = {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(place)}
    return Message(subject, data, headers | own if own else headers)
