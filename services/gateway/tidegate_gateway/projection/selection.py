"""Selects the triggers that a replay or a discard takes, oldest first."""

from datetime import datetime
from itertools import islice
from typing import Annotated, NamedTuple

from msgspec import Meta

from tidegate.basics import times
from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.basics.ranges import END
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.events import Discard
from tidegate.project.definitions import Record, Time
from tidegate.replies import Passed, TriggerRun, TriggerStatus
from tidegate_gateway.projection import questions, search, triggers
from tidegate_gateway.projection.snapshot import Snapshot
from tidegate_gateway.projection.triggers import Found

MAX_SELECTED = 100_000
UNKNOWN = "there is no such trigger"


def _status(text: str) -> None:
    if text not in Status.__members__:
        raise ValueError(f'"{text}" is not a status{suggest(text, Status.__members__)}')


class Selection(Record, frozen=True):
    """`ids`, a filter, or those of `ids` that fit a filter. `flow` also says for which flow."""

    ids: list[str] | None = None
    flow: str | None = None
    webhook: str | None = None
    status: Annotated[str, Meta(extra={"check": _status})] | None = None
    since: Time | None = None
    until: Time | None = None
    # If set, `ids` are treated like a filter's matches, even if the only filter is `flow`.
    once: bool = False
    # If given, the action applies to these flows only.
    flows: list[str] | None = None
    # If set, named triggers are replayed even if they were before, or if a flow succeeded.
    again: bool = False
    # If set, a parked trigger is replayed without its journal, and with new idempotency keys.
    from_start: bool = False
    dry_run: bool = False

    @property
    def names_flows(self) -> bool:
        return self.flow is not None or self.flows is not None

    def runs_of(self, trigger: TriggerStatus) -> list[TriggerRun]:
        named = (run for run in trigger.runs if self.flow in (None, run.flow))
        return [run for run in named if self.flows is None or run.flow in self.flows]

    @property
    def filtered(self) -> bool:
        narrowed = any((self.webhook, self.status, self.since, self.until))
        return self.ids is None or self.once or narrowed


class Chosen(NamedTuple):
    id: str
    seqs: list[int]
    # These hold the ids of the flows that it is taken for, and of those that have it parked.
    flows: list[str]
    parked_by: list[str]
    # These are the names of all flows that the action touches.
    names: list[str]
    # This is what to ask the operator if the request is ambiguous for this trigger.
    question: str | None
    # This is the id of the latest replay. Two replays that follow the same one are duplicates.
    follows: str = ""
    # This is set only for a delayed trigger that has yet to be released.
    due_at: datetime | None = None
    # These are its pauses, by each flow's id and the sequence at which it paused.
    paused: tuple[tuple[str, int], ...] = ()


def _matches(view: Snapshot, wanted: Selection, passed: list[Passed]) -> list[Found]:
    zone = view.catalog.timezone
    since, until = (times.parse(t, zone) if t else None for t in (wanted.since, wanted.until))
    status = Status(wanted.status) if wanted.status else None
    by_filter = search.Filter(wanted.flow, wanted.webhook, status, since, until)
    if wanted.ids is None:
        if not any(by_filter):
            advice = "name ids, or at least one of flow, webhook, status, since and until"
            raise Invalid([Fault("", advice)])
        matches = search.matches(view, by_filter, END, count_ahead=False)
        found = [one for _, one in islice(matches, MAX_SELECTED + 1)]
    else:
        found = []
        for trigger_id in dict.fromkeys(wanted.ids):
            if (one := triggers.by_id(view, trigger_id, count_ahead=False)) is None:
                passed.append(Passed(trigger_id, UNKNOWN))
            elif wanted.filtered and not search.fits(one.status, by_filter):
                reason = f"it is {one.status.status}, and does not fit the filter"
                passed.append(Passed(trigger_id, reason))
            else:
                found.append(one)
    if len(found) > MAX_SELECTED:
        raise Invalid([Fault("", f"more than {MAX_SELECTED} triggers match; narrow it with until")])
    return sorted(found, key=lambda one: one.seqs)


def _flow_ids(view: Snapshot, names: list[str]) -> list[str]:
    return [view.catalog.flows[name].id for name in names if name in view.catalog.flows]


def _parked_by(found: Found, runs: list[TriggerRun]) -> list[str]:
    """Returns flow ids, since another flow may have taken the name of the one that parked it."""
    names = dict.fromkeys(run.flow for run in runs if run.parked)
    return [flow_id for name in names for flow_id in found.parked_by(name)]


def _latest_replay(view: Snapshot, trigger_id: str, flows: list[str]) -> TriggerStatus | None:
    query = "SELECT seq FROM triggers WHERE replay_of = ? ORDER BY seq DESC"
    for (seq,) in view.db.execute(query, (trigger_id,)).fetchall():
        found = triggers.by_seq(view, seq, count_ahead=False)
        replay = found.status if found else None
        if replay and (not replay.runs or any(run.flow in flows for run in replay.runs)):
            return replay
    return None


def for_replay(view: Snapshot, wanted: Selection) -> tuple[list[Chosen], list[Passed]]:
    chosen: list[Chosen] = []
    passed: list[Passed] = []
    present = view.catalog.flows_by_id
    for found in _matches(view, wanted, passed):
        trigger = found.status
        runs = [run for run in wanted.runs_of(trigger) if run.status.final]
        parked = [flow_id for flow_id in _parked_by(found, runs) if flow_id in present]
        earlier = None if parked else _latest_replay(view, trigger.id, [run.flow for run in runs])
        if earlier and earlier.runs and not wanted.names_flows:
            repeated = {run.flow for run in earlier.runs}
            runs = [r for r in runs if r.flow in repeated or r.status not in questions.SUCCEEDED]
        # Where one flow has parked it, the others have done their work.
        flows = parked or _flow_ids(view, [run.flow for run in runs])
        names = [present[flow_id].name for flow_id in flows]
        if trigger.kind in ("schedule", "backfill"):
            passed.append(Passed(trigger.id, "a tick is not replayed; use run or backfill"))
        elif not flows:
            reason = f"it is {trigger.status}, and no present flow has finished it"
            passed.append(Passed(trigger.id, reason))
        elif wanted.filtered and earlier:
            reason = f"it has been replayed as {earlier.id}; name its id to replay it again"
            passed.append(Passed(trigger.id, reason))
        else:
            question = questions.before_replay(trigger, names, earlier, wanted.names_flows)
            question = None if wanted.again else question
            follows = earlier.id if earlier else ""
            chosen.append(Chosen(trigger.id, found.seqs, flows, parked, names, question, follows))
    return chosen, passed


def for_discard(
    view: Snapshot, wanted: Selection
) -> tuple[list[Chosen], list[Passed], list[Discard]]:
    chosen: list[Chosen] = []
    passed: list[Passed] = []
    # This maps a queue and a flow to the ranges so far and the ordinal of their last trigger.
    ranges: dict[tuple[str, str | None], tuple[list[list[int]], int]] = {}
    for found in _matches(view, wanted, passed):
        trigger, runs = found.status, wanted.runs_of(found.status)
        waiting = [run for run in runs if run.status in (Status.QUEUED, Status.SCHEDULED)]
        parking = [run for run in runs if run.parked]
        if wanted.status == Status.ERROR:
            waiting = []
        elif wanted.status:
            parking = []
        names: list[str | None] = [run.flow for run in waiting if not run.pause]
        parked = _parked_by(found, parking)
        paused = [found.pause_of(run.flow) for run in waiting if run.pause]
        still_open = sum(not run.status.final for run in trigger.runs)
        fed = subjects.queue_kind(found.rows[-1]["subject"]) == "webhook" and len(found.rows) == 1
        # A name of None drops it for all flows, including any that is attached later.
        for_every_flow = len(names) == still_open and (names or not (wanted.flow or wanted.flows))
        if fed and trigger.status is Status.QUEUED and for_every_flow:
            names.append(None)
        if not (names or parked or paused):
            reason = f"it is {trigger.status}, and neither waits nor is parked"
            passed.append(Passed(trigger.id, reason))
            continue
        taken = waiting + parking
        question = None if wanted.names_flows else questions.before_discard(trigger.id, taken)
        touched = [run.flow for run in taken]
        due_at = trigger.due_at if trigger.status is Status.SCHEDULED and not paused else None
        one = Chosen(trigger.id, found.seqs, parked, parked, touched, question)
        chosen.append(one._replace(due_at=due_at, paused=tuple(paused)))
        for name in names:
            row = found.row(name)
            queue, seq = row["subject"], row["seq"]
            parts, ordinal = ranges.get((queue, name), ([], -1))
            if row["ordinal"] == ordinal + 1 and parts:
                parts[-1][1] = seq
            else:
                parts.append([seq - 1, seq])
            ranges[queue, name] = (parts, row["ordinal"] or -1)
    discards = [
        Discard(queue, after, until, name, view.catalog.flows[name].id if name else None)
        for (queue, name), (parts, _) in ranges.items()
        for after, until in parts
    ]
    return chosen, passed, discards


def confirmed(view: Snapshot, chosen: list[Chosen]) -> tuple[list[Chosen], list[Passed]]:
    """Splits the triggers into those that a discard took and those that a flow got to first."""
    taken, passed = [], []
    for one in chosen:
        found = triggers.by_id(view, one.id, count_ahead=False)
        runs = [run for run in found.status.runs if run.flow in one.names] if found else []
        dropped = [run.flow for run in runs if run.status is Status.SKIPPED]
        if dropped or not runs:
            taken.append(one._replace(names=dropped))
        for run in (run for run in runs if run.status is not Status.SKIPPED):
            reason = f'the discard came too late for flow "{run.flow}", where it is {run.status}'
            if run.status is Status.RUNNING and found and found.seqs == one.seqs:
                reason += "; if that attempt fails, there is no other"
            passed.append(Passed(one.id, reason))
    return taken, passed
