"""Selects the triggers that an erasure takes, and says what the queue service needs to know."""

import sqlite3
from collections.abc import Iterator

from tidegate.basics.statuses import Status
from tidegate.model.events import Erased, Outcome, TriggersErased
from tidegate.replies import Passed
from tidegate_gateway.projection import courses, selection, triggers
from tidegate_gateway.projection.selection import Matched
from tidegate_gateway.projection.snapshot import Snapshot, moment
from tidegate_gateway.projection.triggers import Found

# Each of these has the same body as the trigger, or has its error as its body.
_RELATIVES = (
    "SELECT id FROM triggers WHERE replay_of = :id UNION"
    " SELECT replay_of FROM triggers WHERE id = :id AND replay_of IS NOT NULL UNION"
    " SELECT id FROM triggers WHERE caused_by = :id AND kind = 'alarm'"
)


def choose(view: Snapshot, matched: Matched) -> tuple[list[Found], list[Passed]]:
    passed: list[Passed] = []
    chosen = selection.matches(view, matched, passed)
    known = {found.status.id for found in chosen}
    # The list grows as it is gone through, so a replay of a replay is reached too.
    for found in chosen:
        for (other,) in view.db.execute(_RELATIVES, {"id": found.status.id}).fetchall():
            if other not in known and (more := triggers.by_id(view, other, count_ahead=False)):
                known.add(other)
                chosen.append(more)
    # Naming an erased trigger again is how to wait for the end of its erasure.
    return [one for one in chosen if matched.wanted.ids or not one.status.erased], passed


def is_open(found: Found) -> bool:
    """Tells whether a flow may yet run the trigger, or keeps a copy of it."""
    runs = found.status.runs
    return not found.status.status.final or any(r.parked or not r.status.final for r in runs)


def event_for(view: Snapshot, chosen: list[Found]) -> TriggersErased:
    cycles = [cycle for found in chosen for cycle in found.cycles]
    firsts = list(filter(None, {courses.of(cycle).batch for cycle in cycles}))
    erased = [one for found in chosen for one in _rows(found)]
    return TriggersErased(erased, triggers.seqs_of(view, firsts))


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
