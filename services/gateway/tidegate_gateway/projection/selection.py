"""Selects the triggers that a retry, a replay or a discard takes, oldest first."""

from datetime import datetime
from itertools import islice
from typing import NamedTuple

from tidegate.basics.errors import Fault, Invalid
from tidegate.basics.ranges import END
from tidegate.basics.statuses import SUCCEEDED, Status
from tidegate.model import subjects
from tidegate.model.events import Discard
from tidegate.replies import Affected, Passed, TriggerRun, TriggerStatus
from tidegate.store.objects import ERASED
from tidegate_gateway.projection import questions, search, triggers
from tidegate_gateway.projection.filters import Asked, Filter, status_named
from tidegate_gateway.projection.snapshot import Snapshot
from tidegate_gateway.projection.triggers import Found

MAX_SELECTED = 100_000


class Selection(Asked, frozen=True):
    """`ids`, a filter, or those of `ids` that fit a filter. `flow` also says for which flow."""

    ids: list[str] | None = None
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
        meant = Filter(self.flow, parked=self.parked, held=self.held, cause=self.cause or None)
        named = meant.runs_of(trigger)
        return [run for run in named if self.flows is None or run.flow in self.flows]

    @property
    def filtered(self) -> bool:
        return self.ids is None or self.once or self.narrows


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
    # These have it parked in a batch, by each flow's id and the id of the batch's first trigger.
    batches: tuple[tuple[str, str], ...] = ()


class Matched(NamedTuple):
    """Holds a selection, and the sequences of the triggers that hold its `q` if it has one."""

    wanted: Selection
    with_text: list[int] | None = None


def matches(view: Snapshot, matched: Matched, passed: list[Passed]) -> list[Found]:
    wanted, with_text = matched
    by_filter = wanted.parsed(view.catalog.timezone)
    if wanted.ids is None:
        if not (wanted.flow or wanted.narrows):
            raise Invalid([Fault("", "name ids, or give a filter such as flow, status or label")])
        seqs = search.candidates(view, by_filter, END) if with_text is None else with_text
        fitting = search.among(view, by_filter, seqs, count_ahead=False)
        found = [one for _, one in islice(fitting, MAX_SELECTED + 1)]
    else:
        found, hits = [], set(with_text or ())
        for trigger_id in dict.fromkeys(triggers.whole_id(view, one) for one in wanted.ids):
            if (one := triggers.by_id(view, trigger_id, count_ahead=False)) is None:
                passed.append(Passed(trigger_id, triggers.UNKNOWN))
            elif wanted.filtered and not (
                by_filter.fits(one.status) and (with_text is None or hits.intersection(one.seqs))
            ):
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


def for_replay(view: Snapshot, matched: Matched) -> tuple[list[Chosen], list[Passed]]:
    wanted = matched.wanted
    chosen: list[Chosen] = []
    passed: list[Passed] = []
    present = view.catalog.flows_by_id
    for found in matches(view, matched, passed):
        trigger = found.status
        runs = [run for run in wanted.runs_of(trigger) if run.status.final]
        parked = [flow_id for flow_id in _parked_by(found, runs) if flow_id in present]
        earlier = None if parked else _latest_replay(view, trigger.id, [run.flow for run in runs])
        if earlier and earlier.runs and not wanted.names_flows:
            repeated = {run.flow for run in earlier.runs}
            runs = [r for r in runs if r.flow in repeated or r.status not in SUCCEEDED]
        # Where one flow has parked it, the others have done their work.
        flows = parked or _flow_ids(view, [run.flow for run in runs])
        names = [present[flow_id].name for flow_id in flows]
        if trigger.kind in ("schedule", "backfill"):
            passed.append(Passed(trigger.id, "a tick is not replayed; use run or backfill"))
        elif trigger.erased:
            passed.append(Passed(trigger.id, ERASED))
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
            one = Chosen(trigger.id, found.seqs, flows, parked, names, question, follows)
            firsts = {run.flow: run.batch for run in runs}
            batches = ((flow_id, firsts.get(present[flow_id].name)) for flow_id in parked)
            chosen.append(one._replace(batches=tuple((f, first) for f, first in batches if first)))
    return chosen, passed


def for_discard(
    view: Snapshot, matched: Matched, *, all_flows: bool = False
) -> tuple[list[Chosen], list[Passed], list[Discard]]:
    wanted, status = matched.wanted, status_named(matched.wanted.status)
    chosen: list[Chosen] = []
    passed: list[Passed] = []
    # This maps a queue and a flow to the ranges so far and the ordinal of their last trigger.
    ranges: dict[tuple[str, str | None], tuple[list[list[int]], int]] = {}
    for found in matches(view, matched, passed):
        trigger, runs = found.status, wanted.runs_of(found.status)
        waiting = [run for run in runs if run.status in (Status.QUEUED, Status.SCHEDULED)]
        parking = [run for run in runs if run.parked]
        if status is Status.ERROR:
            waiting = []
        elif status:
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
        is_clear = wanted.names_flows or all_flows
        question = None if is_clear else questions.before_discard(trigger.id, taken)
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


def for_retry(view: Snapshot, matched: Matched) -> tuple[list[Affected], list[Passed]]:
    chosen, passed = list[Affected](), list[Passed]()
    for found in matches(view, matched, passed):
        runs = matched.wanted.runs_of(found.status)
        if names := [run.flow for run in runs if run.held or run.retry_at]:
            chosen.append(Affected(found.status.id, [], names))
        else:
            passed.append(Passed(found.status.id, "it is not held and waits for no retry"))
    return chosen, passed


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
