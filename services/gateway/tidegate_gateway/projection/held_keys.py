"""Lists a flow's held keys, each with its first trigger and how many triggers wait behind that."""

import sqlite3
from collections import Counter
from collections.abc import Iterable

import msgspec

from tidegate.basics import ranges
from tidegate.basics.ranges import Range
from tidegate.model import keys
from tidegate.model.events import AppliedFlow
from tidegate.replies import HeldKey
from tidegate_gateway.projection import courses, unfinished
from tidegate_gateway.projection.snapshot import Snapshot, moment
from tidegate_gateway.projection.unfinished import Key

# A stopped flow may have millions that it has yet to read, and only this many are looked through.
_UNREAD_COUNTED = 100_000


def after(view: Snapshot, flow: AppliedFlow, seq: int, limit: int) -> dict[int, HeldKey]:
    """Returns them by their first trigger's sequence, oldest first, and without their values."""
    held = [key for key in unfinished.held(view, flow) if key.first > seq][:limit]
    behind: dict[int, int] = {}
    for lane, queue in view.queues(flow):
        if some := [key for key in held if key.queue == queue]:
            behind |= _behind(view, flow, lane, queue, some)
    found = {}
    for key in held:
        row = view.db.execute(
            "SELECT triggers.id, cycles.error, cycles.finished_at, run, course FROM triggers"
            " LEFT JOIN cycles ON cycles.seq = triggers.seq AND flow = ?"
            " WHERE triggers.seq = ? ORDER BY run DESC",
            (flow.name, key.first),
        ).fetchone()
        if row and key.failure:
            found[key.first] = HeldKey(
                key=None,
                trigger_id=row["id"],
                last_error=row["error"],
                attempts=key.failure.attempts,
                failed_at=row["finished_at"] and moment(row["finished_at"]),
                behind=behind[key.first],
                batch=_members(view, row, key.failure.last) if key.failure.last else None,
            )
    return found


def _members(view: Snapshot, first: sqlite3.Row, last: int) -> int:
    query = "SELECT count(*) FROM cycles WHERE run = ? AND seq <= ? AND instr(course, ?)"
    named = (courses.of(first).batch or "").encode()
    return int(view.db.execute(query, (first["run"], last, named)).fetchone()[0])


def _behind(
    view: Snapshot, flow: AppliedFlow, lane: int, queue: str, held: list[Key]
) -> dict[int, int]:
    if unfinished.is_one_key(view, flow, queue):
        return {
            key.first: max(unfinished.count(view, flow, [(lane, queue)]) - 1, 0) for key in held
        }
    # A key's size leaves out what the lane has yet to read, and includes what has been discarded.
    unread = [part[1:] for part in view.unread(flow, lane, queue)]
    more = _by_key(view, flow, queue, unread, _UNREAD_COUNTED)
    dropped = ranges.gaps(view.catalog.kept(queue, flow.id))
    counts = {}
    for key in held:
        within = ranges.past(dropped, key.first) if key.size > 1 else []
        gone = _by_key(
            view, flow, queue, ((a, min(b, key.last)) for a, b in within if a < key.last)
        )
        counts[key.first] = max(key.size - 1 + more[key.name] - gone[key.name], 0)
    return counts


def _by_key(
    view: Snapshot, flow: AppliedFlow, queue: str, within: Iterable[Range], limit: int = -1
) -> Counter[str]:
    """Counts the flow's triggers in these ranges by the name of their key."""
    rows = view.db.execute(
        "SELECT name, count(*) FROM (SELECT coalesce(triggers.key, :none) AS name"
        " FROM json_each(:within) CROSS JOIN triggers"
        " WHERE queue = (SELECT id FROM queues WHERE subject = :queue)"
        " AND seq > json_extract(value, '$[0]') AND seq <= json_extract(value, '$[1]')"
        " AND instr(coalesce(nullif(only_for, ''), :flow), :flow) LIMIT :limit) GROUP BY name",
        {
            "none": keys.NONE,
            "within": msgspec.json.encode(list(within)).decode(),
            "queue": queue,
            "flow": flow.id,
            "limit": limit,
        },
    )
    counts: Counter[str] = Counter()
    for name, count in rows:
        counts.update(dict.fromkeys({name, keys.short(name)}, count))
    return counts
