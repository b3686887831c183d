"""Ends pauses, each exactly once.

A batch covers one stream, and a woken trigger must go into its queue. So pauses are settled there,
under one guard, and each PausesSettled is then repeated in the run stream, which holds the pauses.
Whoever wants to settle more first repeats what a crash has left out.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import asdict, replace

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.model.events import Event, PausesEnded, PausesSettled, TriggerPaused
from tidegate.store import streams
from tidegate.store.errors import Conflict, again_on_conflict
from tidegate.store.log import Log
from tidegate.store.objects import Objects
from tidegate.store.open_pauses import Open, OpenPauses

_DISCARDS_PER_EVENT = 2000


class Guard(NamedTuple):
    """Says what must not have changed for a decision about the open pauses to hold."""

    after: int
    edition: int


@again_on_conflict
async def up_to_date(log: Log, pauses: OpenPauses) -> Guard:
    await pauses.check()
    edition, last = pauses.edition, await log.last(streams.TRIGGERS, subjects.SETTLED)
    await pauses.catch_up()
    while last and pauses.last_end[1] < last.seq:
        guard = await _end_guard(log, pauses)
        if (
            entry := await log.next(streams.TRIGGERS, subjects.SETTLED, pauses.last_end[1])
        ) is None:
            break
        _check(pauses, edition)
        ended = PausesEnded(entry.seq, **asdict(entry.expect(PausesSettled)))
        await log.append(subjects.PAUSES_ENDED, ended, after=guard)
        await pauses.catch_up()
    return Guard(last.seq if last else 0, edition)


async def _end_guard(log: Log, pauses: OpenPauses) -> int:
    """Returns the sequence that a PausesEnded must expect. Retention may have taken the last."""
    last = await log.last(streams.RUNS, subjects.PAUSES_ENDED)
    if last and last.seq != pauses.last_end[0]:
        await pauses.catch_up()
    return last.seq if last else 0


async def last_repeated(log: Log) -> int:
    """Returns the sequence of the last PausesSettled that the run stream knows of."""
    last = await log.last(streams.RUNS, subjects.PAUSES_ENDED)
    return event.settled if last and isinstance(event := last.decode(), PausesEnded) else 0


def _check(pauses: OpenPauses, edition: int) -> None:
    if pauses.edition != edition:
        raise Conflict("another process is building the index of pauses anew")


async def settle(
    log: Log,
    pauses: OpenPauses,
    guard: Guard,
    ending: Mapping[Open, tuple[str, Event] | None],
    reason: str | None = None,
) -> None:
    """Each pause has its queue and its woken trigger, or else there is a reason to drop them all.

    Raises Conflict if other pauses have been settled since `up_to_date` gave the guard.
    """
    _check(pauses, guard.edition)
    settled, woken = PausesSettled({}, wall_clock.now(), reason), []
    # The triggers follow in the order in which the event names them.
    for pause in sorted(ending, key=attrgetter("flow_id")):
        settled.pauses.setdefault(pause.flow_id, []).append(pause.seq)
        woken += [(*append, None)] if (append := ending[pause]) else []
    await log.append_together((subjects.SETTLED, settled, guard.after), *woken)


async def discard(
    log: Log, pauses: OpenPauses, flow_id: str, seqs: Sequence[int], reason: str
) -> None:
    """Drops those of the flow's triggers that are still paused."""

    @again_on_conflict
    async def drop(some: Sequence[int]) -> list[Open]:
        guard = await up_to_date(log, pauses)
        if found := list(filter(None, (pauses.at(flow_id, seq) for seq in some))):
            await settle(log, pauses, guard, dict.fromkeys(found), reason)
        return found

    for start in range(0, len(seqs), _DISCARDS_PER_EVENT):
        for pause in await drop(seqs[start : start + _DISCARDS_PER_EVENT]):
            if pause.object:
                await Objects(log).erase(pause.object)
    if seqs:
        await up_to_date(log, pauses)


@again_on_conflict
async def restate(log: Log, pauses: OpenPauses, records: Sequence[TriggerPaused]) -> None:
    """Stores those that are still open again. The guard keeps one from following its own end."""
    edition = (await up_to_date(log, pauses)).edition
    guard = await _end_guard(log, pauses)
    still = [replace(r, restated=True) for r in records if pauses.at(r.flow_id, r.outcome.seq)]
    nothing = PausesEnded(pauses.last_end[1])
    _check(pauses, edition)
    if still:
        again = ((subjects.PAUSED, record, None) for record in still)
        await log.append_together((subjects.PAUSES_ENDED, nothing, guard), *again)


async def undo_unknown(log: Log, pauses: OpenPauses) -> None:
    """Deletes the triggers that were woken from pauses which a restored run stream does not have.

    A backup saves that stream first. Such a trigger is unfinished in it, and will pause again.
    """
    await pauses.catch_up()
    async for entry in log.read_all(streams.TRIGGERS, subjects.SETTLED, pauses.last_end[1]):
        settled = entry.expect(PausesSettled)
        named = ((flow_id, seq) for flow_id, seqs in settled.pauses.items() for seq in seqs)
        for woken, pause in enumerate(() if settled.reason else named, entry.seq + 1):
            if pauses.at(*pause) is None:
                await log.delete(streams.TRIGGERS, woken)
    await up_to_date(log, pauses)
