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
    seq: int
    queue: str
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


def _matches(
    view: Snapshot, wanted: Selection, passed: list[Passed]
) -> list[tuple[int, TriggerStatus]]:
    zone = view.catalog.timezone
    since, until = (times.parse(t, zone) if t else None for t in (wanted.since, wanted.until))
    status = Status(wanted.status) if wanted.status else None
    by_filter = search.Filter(wanted.flow, wanted.webhook, status, since, until)
    if wanted.ids is None:
        if not any(by_filter):
            advice = "name ids, or at least one of flow, webhook, status, since and until"
            raise Invalid([Fault("", advice)])
        matches = search.matches(view, by_filter, END, count_ahead=False)
        found = list(islice(matches, MAX_SELECTED + 1))
    else:
        found = []
        for trigger_id in dict.fromkeys(wanted.ids):
            row = triggers.row_of(view, trigger_id)
            if not (row and (trigger := triggers.at(view, row["seq"], count_ahead=False))):
                passed.append(Passed(trigger_id, UNKNOWN))
            elif wanted.filtered and not search.fits(trigger, by_filter):
                reason = f"it is {trigger.status}, and does not fit the filter"
                passed.append(Passed(trigger_id, reason))
            else:
                found.append((row["seq"], trigger))
    if len(found) > MAX_SELECTED:
        raise Invalid([Fault("", f"more than {MAX_SELECTED} triggers match; narrow it with until")])
    return sorted(found, key=lambda item: item[0])


def _flow_ids(view: Snapshot, names: list[str]) -> list[str]:
    return [view.catalog.flows[name].id for name in names if name in view.catalog.flows]


def _parked_by(view: Snapshot, seq: int, runs: list[TriggerRun]) -> list[str]:
    """Returns flow ids, since another flow may have taken the name of the one that parked it."""
    names = dict.fromkeys(run.flow for run in runs if run.parked)
    return [flow_id for name in names for flow_id in triggers.parked_by(view, seq, name)]


def _latest_replay(view: Snapshot, trigger_id: str, flows: list[str]) -> TriggerStatus | None:
    query = "SELECT seq FROM triggers WHERE replay_of = ? ORDER BY seq DESC"
    for (seq,) in view.db.execute(query, (trigger_id,)).fetchall():
        replay = triggers.at(view, seq, count_ahead=False)
        if replay and (not replay.runs or any(run.flow in flows for run in replay.runs)):
            return replay
    return None


def for_replay(view: Snapshot, wanted: Selection) -> tuple[list[Chosen], list[Passed]]:
    chosen: list[Chosen] = []
    passed: list[Passed] = []
    present = view.catalog.flows_by_id
    for seq, trigger in _matches(view, wanted, passed):
        runs = [run for run in wanted.runs_of(trigger) if run.status.final]
        parked = [flow_id for flow_id in _parked_by(view, seq, runs) if flow_id in present]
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
        elif row := triggers.row_at(view, seq):
            question = questions.before_replay(trigger, names, earlier, wanted.names_flows)
            question = None if wanted.again else question
            queue, follows = row["subject"], earlier.id if earlier else ""
            chosen.append(Chosen(trigger.id, seq, queue, flows, parked, names, question, follows))
    return chosen, passed


def for_discard(
    view: Snapshot, wanted: Selection
) -> tuple[list[Chosen], list[Passed], list[Discard]]:
    chosen: list[Chosen] = []
    passed: list[Passed] = []
    # This maps a queue and a flow to the ranges so far and the ordinal of their last trigger.
    ranges: dict[tuple[str, str | None], tuple[list[list[int]], int]] = {}
    for seq, trigger in _matches(view, wanted, passed):
        runs = wanted.runs_of(trigger)
        waiting = [run for run in runs if run.status in (Status.QUEUED, Status.SCHEDULED)]
        parking = [run for run in runs if run.parked]
        if wanted.status == Status.ERROR:
            waiting = []
        elif wanted.status:
            parking = []
        names: list[str | None] = [run.flow for run in waiting]
        parked = _parked_by(view, seq, parking)
        row = triggers.row_at(view, seq)
        still_open = sum(not run.status.final for run in trigger.runs)
        fed = row and subjects.queue_kind(row["subject"]) == "webhook"
        # A name of None drops it for all flows, including any that is attached later.
        for_every_flow = len(names) == still_open and (names or not (wanted.flow or wanted.flows))
        if fed and trigger.status is Status.QUEUED and for_every_flow:
            names.append(None)
        if not (row and (names or parked)):
            reason = f"it is {trigger.status}, and neither waits nor is parked"
            passed.append(Passed(trigger.id, reason))
            continue
        taken = waiting + parking
        question = None if wanted.names_flows else questions.before_discard(trigger.id, taken)
        touched = [run.flow for run in taken]
        due_at = trigger.due_at if trigger.status is Status.SCHEDULED else None
        queue = row["subject"]
        one = Chosen(trigger.id, seq, queue, parked, parked, touched, question, due_at=due_at)
        chosen.append(one)
        for name in names:
            found, ordinal = ranges.get((queue, name), ([], -1))
            if row["ordinal"] == ordinal + 1 and found:
                found[-1][1] = seq
            else:
                found.append([seq - 1, seq])
            ranges[queue, name] = (found, row["ordinal"] or -1)
    discards = [
        Discard(queue, after, until, name, view.catalog.flows[name].id if name else None)
        for (queue, name), (found, _) in ranges.items()
        for after, until in found
    ]
    return chosen, passed, discards


def confirmed(view: Snapshot, chosen: list[Chosen]) -> tuple[list[Chosen], list[Passed]]:
    """Splits the triggers into those that a discard took and those that a flow got to first."""
    taken, passed = [], []
    for one in chosen:
        row = triggers.row_of(view, one.id)
        trigger = row and triggers.at(view, row["seq"], count_ahead=False)
        runs = [run for run in trigger.runs if run.flow in one.names] if trigger else []
        dropped = [run.flow for run in runs if run.status is Status.SKIPPED]
        if dropped or not runs:
            taken.append(one._replace(names=dropped))
        for run in (run for run in runs if run.status is not Status.SKIPPED):
            reason = f'the discard came too late for flow "{run.flow}", where it is {run.status}'
            if run.status is Status.RUNNING and row and row["seq"] == one.seq:
                reason += "; if that attempt fails, there is no other"
            passed.append(Passed(one.id, reason))
    return taken, passed
