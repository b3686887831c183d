"""Finds and counts the triggers that wait for a flow, also those that later ones have passed."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tidegate.basics import ranges
from tidegate.basics.ranges import END
from tidegate.model import keys, subjects
from tidegate.model.events import AppliedFlow, Failure
from tidegate_gateway.projection.snapshot import Snapshot

_failure = msgspec.json.Decoder(Failure)
_OF_QUEUE = "unfinished.flow_id = :flow AND unfinished.queue = :queue"
_IN_QUEUE = "triggers.queue = (SELECT id FROM queues WHERE subject = :queue)"
# This says in SQL what `keys.is_unfinished` does.
_IS_UNFINISHED = (
    f"EXISTS (SELECT 1 FROM unfinished WHERE {_OF_QUEUE} AND seq BETWEEN first AND last"
    f" AND name IN ('#' || seq, substr(triggers.key, 1, 8), coalesce(triggers.key, '{keys.NONE}')))"
)


class Key(NamedTuple):
    """Describes a key that has unfinished triggers. `first` is the sequence of the oldest."""

    queue: str
    name: str
    first: int
    last: int
    size: int
    failure: Failure | None


def _key(row: sqlite3.Row) -> Key:
    failure = row["failure"] and _failure.decode(row["failure"])
    return Key(row["queue"], row["name"], row["first"], row["last"], row["count"], failure)


def is_one_key(view: Snapshot, flow: AppliedFlow, queue: str) -> bool:
    """Tells whether the queue is strictly ordered. Each trigger then has a name of its own."""
    webhook = view.catalog.webhook_of(flow)
    if webhook is None or subjects.queue_kind(queue) != "webhook":
        return True
    return not webhook.definition.key and flow.definition.concurrency is None


def key_of(view: Snapshot, flow: AppliedFlow, queue: str, seq: int, key: str | None) -> Key | None:
    """Returns the trigger's key, if that is unfinished at this trigger or before it."""
    row = view.db.execute(
        "SELECT * FROM unfinished WHERE flow_id = ? AND queue = ? AND name IN (?,?,?)"
        " AND first <= ? ORDER BY first",
        (flow.id, queue, *keys.names(seq, key or keys.NONE), seq),
    ).fetchone()
    return _key(row) if row else None


def is_held(view: Snapshot, flow: AppliedFlow, queue: str, failure: Failure | None) -> bool:
    if failure is None or not failure.held or view.catalog.is_released(flow, failure):
        return False
    return ranges.cover(view.catalog.kept(queue, flow.id), failure.seq)


def held(view: Snapshot, flow: AppliedFlow) -> list[Key]:
    """Returns the flow's held keys, oldest first."""
    queues = {queue for _, queue in view.queues(flow)}
    query = "SELECT * FROM unfinished WHERE flow_id = ? AND held ORDER BY first"
    found = map(_key, view.db.execute(query, (flow.id,)))
    return [k for k in found if k.queue in queues and is_held(view, flow, k.queue, k.failure)]


def holding_all(view: Snapshot, flow: AppliedFlow, queue: str) -> Key | None:
    """Returns the held key of a queue that is one key, since everything there waits behind it."""
    query = "SELECT * FROM unfinished WHERE flow_id = ? AND queue = ? AND held ORDER BY first"
    rows = view.db.execute(query, (flow.id, queue)) if is_one_key(view, flow, queue) else ()
    return next((key for key in map(_key, rows) if is_held(view, flow, queue, key.failure)), None)


def failing_flows(view: Snapshot) -> Iterator[AppliedFlow]:
    rows = view.db.execute("SELECT DISTINCT flow_id FROM unfinished WHERE held OR retrying")
    return filter(None, (view.catalog.flows_by_id.get(flow_id) for (flow_id,) in rows))


def being_retried(view: Snapshot, flow: AppliedFlow) -> list[int]:
    query = "SELECT queue, first FROM unfinished WHERE flow_id = ? AND retrying"
    kept = {queue: view.catalog.kept(queue, flow.id) for _, queue in view.queues(flow)}
    rows = view.db.execute(query, (flow.id,))
    return [seq for queue, seq in rows if ranges.cover(kept.get(queue, []), seq)]


def retrying(view: Snapshot, flow: AppliedFlow, queue: str | None = None) -> int:
    """Counts the keys whose first trigger is being retried."""
    query = (
        "SELECT count(*) FROM unfinished"
        " WHERE flow_id = ? AND retrying AND queue = coalesce(?, queue)"
    )
    return int(view.db.execute(query, (flow.id, queue)).fetchone()[0])


def passed(view: Snapshot, flow: AppliedFlow, queue: str, before: int = END) -> Iterator[int]:
    """Yields, newest first, the unfinished triggers among those that the flow has read."""
    values = {"flow": flow.id, "queue": queue, "before": before}
    # Most keys have one trigger, and need no search among the finished ones between them.
    many = f"FROM unfinished WHERE {_OF_QUEUE} AND count > 1"
    rows = view.db.execute(
        f"SELECT last FROM unfinished WHERE {_OF_QUEUE} AND last < :before UNION"
        f" SELECT seq FROM triggers WHERE {_IN_QUEUE} AND seq >= (SELECT min(first) {many})"
        f" AND seq <= min((SELECT max(last) {many}), :before - 1) AND {_IS_UNFINISHED}"
        " ORDER BY 1 DESC",
        values,
    )
    kept = view.catalog.kept(queue, flow.id)
    return (seq for (seq,) in rows if ranges.cover(kept, seq))


def count_passed(view: Snapshot, flow: AppliedFlow, lane: int, queue: str) -> int:
    """Counts what `passed` yields, without going through it."""
    state, catalog = view.state(flow, lane), view.catalog
    place, read = catalog.place(flow, state, queue), catalog.read(flow, state, queue)
    if place == read:
        return 0
    dropped = ranges.past(ranges.gaps(catalog.kept(queue, flow.id)), place)
    within = [(after, min(until, read)) for after, until in dropped if after < read]
    row = view.db.execute(
        f"SELECT (SELECT total(count) FROM unfinished WHERE {_OF_QUEUE}) - count(*)"
        f" FROM json_each(:within) CROSS JOIN triggers WHERE {_IN_QUEUE}"
        " AND seq > json_extract(value, '$[0]') AND seq <= json_extract(value, '$[1]')"
        f" AND {_IS_UNFINISHED}",
        {"flow": flow.id, "queue": queue, "within": msgspec.json.encode(within).decode()},
    ).fetchone()
    return max(int(row[0]), 0)


def count(view: Snapshot, flow: AppliedFlow, queues: list[tuple[int, str]] | None = None) -> int:
    """Counts the triggers that wait for the flow, without those in progress."""
    total, running = 0, view.running(flow.id)
    for lane, queue in view.queues(flow) if queues is None else queues:
        kept = view.catalog.kept(queue, flow.id)
        total += sum(map(view.count, view.unread(flow, lane, queue)))
        total += count_passed(view, flow, lane, queue)
        total -= sum(source == queue and ranges.cover(kept, seq) for source, seq in running)
    return max(total, 0)
