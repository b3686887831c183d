"""Sums up the month's runs and run time, and compares them with the plan."""

from datetime import datetime

from tidegate.basics import units
from tidegate.replies import Usage
from tidegate_gateway.projection.snapshot import Snapshot


def report(view: Snapshot, month: str, start: datetime, counted: int) -> Usage:
    """Under a plan, `counted` is the log's own count of runs."""
    general, plan = view.catalog.general, view.catalog.general.plan_for()
    max_runtime = plan.max_runtime if plan and plan.metered else None
    allowed = units.seconds(max_runtime) if max_runtime else None
    # A run's id begins with its time in hexadecimal milliseconds, so ids can select the month.
    rows = view.db.execute(
        "SELECT flow_id, count(*), total(finished_at - started_at),"
        " total(max(finished_at - started_at - ?, 0)) FROM runs"
        " WHERE id >= ? AND status != 'ERROR_SKIP' GROUP BY flow_id",
        (allowed, f"{int(start.timestamp() * 1000):012x}"),
    ).fetchall()
    plus = {flow.id for flow in view.catalog.flows.values() if flow.definition.plus}
    ordinary = [row for row in rows if row[0] not in plus]
    runs = counted if plan else sum(row[1] for row in ordinary)
    limit = plan.monthly_runs if plan else None
    return Usage(
        month=month,
        plan=general.plan,
        metered=bool(plan and plan.metered),
        runs=runs,
        monthly_runs=limit,
        remaining_runs=None if limit is None else max(limit - runs, 0),
        excess_runs=0 if limit is None else max(runs - limit, 0),
        plus_runs=sum(row[1] for row in rows if row[0] in plus),
        runtime_seconds=round(sum(row[2] for row in ordinary), 3),
        excess_runtime_seconds=round(sum(row[3] for row in ordinary), 3),
    )
