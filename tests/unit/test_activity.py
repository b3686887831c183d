"""The sums behind the console's charts."""

import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta

from tidegate.basics.statuses import Status
from tidegate.model.catalog import Catalog
from tidegate.model.events import Outcome
from tidegate_gateway.projection import activity, schema
from tidegate_gateway.projection.snapshot import Snapshot

NOW = datetime(2026, 3, 10, 12, 10, tzinfo=UTC)


def cycle(hours_ago, waited, **more):
    started = NOW - timedelta(hours=hours_ago)
    received = started - timedelta(seconds=waited)
    return Outcome("id", Status.SUCCESS, 1, received, 0, started, started, **more)


def test_cycles_add_up_by_flow_and_period_and_old_ones_go():
    noted = [
        ("a", cycle(9 * 24, 1)),
        ("a", cycle(3 * 24, 8, error="failed")),
        ("a", cycle(5, 4)),
        ("a", cycle(0, 500, due_at=NOW - timedelta(seconds=2))),
        ("a", cycle(0, 900, attempt=2, error="failed")),
        ("b", cycle(0, 30)),
    ]
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(schema.TABLES)
        tally = activity.Tally()
        for flow_id, one in noted:
            tally.note(flow_id, [one])
            tally.write(db)

        def busy(flow_id, step, count):
            found = activity.periods(Snapshot(db, Catalog()), flow_id, step, count, NOW.timestamp())
            return {index: one[1:] for index, one in enumerate(found) if one.cycles}

        latest = (2, 1, 1, 2, 2)
        assert busy("a", 60, 60) == {59: latest}
        assert busy(None, 60, 60) == {59: (3, 1, 2, 32, 30)}
        assert busy("a", 1800, 48) == {37: (1, 0, 1, 4, 4), 47: latest}
        assert busy("a", 10800, 80) == {55: (1, 1, 1, 8, 8), 77: (1, 0, 1, 4, 4), 79: latest}
