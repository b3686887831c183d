"""Selects the triggers that an erasure takes, and says what the queue service needs to know."""

import json
import sqlite3
from collections.abc import Iterator
from itertools import chain

from tidegate.basics.batches import in_batches
from tidegate.basics.statuses import Status
from tidegate.model.events import Erased, Outcome, SharedCycle, TriggersErased
from tidegate.replies import Passed
from tidegate_gateway.projection import courses, selection, triggers
from tidegate_gateway.projection.selection import Matched
from tidegate_gateway.projection.snapshot import Snapshot, moment
from tidegate_gateway.projection.triggers import Found

# Each of these has the same body as the trigger, or has its error as its body.
_RELATIVES = (
    "SELECT id FROM triggers WHERE replay_of = :id UNION"
    " SELECT replay_of FROM triggers WHERE id = :id AND replay_of IS NOT NULL UNION"
    " SELECT id FROM triggers WHERE kind = 'alarm'"
    " AND caused_by IN (SELECT value FROM json_each(:failed))"
)


def choose(view: Snapshot, matched: Matched) -> tuple[list[Found], list[Passed]]:
    passed: list[Passed] = []
    chosen = selection.matches(view, matched, passed)
    known = {found.status.id for found in chosen}
    # The list grows as it is gone through, so a replay of a replay is reached too.
    for found in chosen:
        own, firsts = found.status.id, {courses.of(cycle).batch for cycle in found.cycles}
        values = {"id": own, "failed": json.dumps([own, *filter(None, firsts)])}
        for (other,) in view.db.execute(_RELATIVES, values).fetchall():
            if other not in known and (more := triggers.by_id(view, other, count_ahead=False)):
                known.add(other)
                chosen.append(more)
    # Naming an erased trigger again is how to wait for the end of its erasure.
    return [one for one in chosen if matched.wanted.ids or not one.status.erased], passed


def is_open(found: Found) -> bool:
    """Tells whether a flow may yet run the trigger, or keeps a copy of it."""
    runs = found.status.runs
    return not found.status.status.final or any(r.parked or not r.status.final for r in runs)


def batches(view: Snapshot, chosen: list[Found]) -> list[SharedCycle]:
    cycles = (cycle for found in chosen for cycle in found.cycles)
    named = {(c["flow_id"], c["run_id"], first) for c in cycles if (first := courses.of(c).batch)}
    return [
        SharedCycle(flow_id, run_id, first, seq)
        for flow_id, run_id, first in named
        for seq in triggers.seqs_of(view, [first])
        if run_id
    ]


def events_for(view: Snapshot, chosen: list[Found]) -> Iterator[TriggersErased]:
    """A trigger has a row for each of its wakes, and a batch for each of its attempts."""
    rows = (one for found in chosen for one in _rows(found))
    for part in in_batches(chain(rows, batches(view, chosen)), lambda _: 0):
        erased = [one for one in part if isinstance(one, Erased)]
        yield TriggersErased(erased, [one for one in part if isinstance(one, SharedCycle)])


def _rows(found: Found) -> Iterator[Erased]:
    for row in found.rows:
        yield Erased(row["subject"], row["kind"], row["webhook"], _facts(row))


def _facts(row: sqlite3.Row) -> Outcome:
    at, due = moment(row["received_at"]), row["due_at"] and moment(row["due_at"])
    return Outcome(
        *(row["id"], Status.SKIPPED, row["seq"], at, row["size"], at, at),
        due_at=None if row["leg"] else due,
        woken_at=due if row["leg"] else None,
        content_type=row["content_type"],
        ticks=row["ticks"],
        replay_of=row["replay_of"],
        caused_by=row["caused_by"],
    )
