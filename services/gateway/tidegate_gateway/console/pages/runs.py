"""Serves a run's page."""

from litestar import get
from litestar.params import FromPath

from tidegate.replies import CycleStatus, LogLine, RunDetail, StepStatus
from tidegate_gateway.api import runs
from tidegate_gateway.api.backend import AnyRequest, Backend, access
from tidegate_gateway.console.rendering import Page, page
from tidegate_gateway.projection import courses
from tidegate_gateway.projection import runs as run_queries
from tidegate_gateway.projection import triggers as trigger_queries
from tidegate_gateway.projection.snapshot import Snapshot


def _by_cycle(run: RunDetail) -> dict[str, dict[int | None, list[LogLine]]]:
    """Groups the lines that steps wrote by trigger id, and then by step."""
    lines: dict[str, dict[int | None, list[LogLine]]] = {}
    for line in run.log:
        if line.trigger_id and line.step:
            lines.setdefault(line.trigger_id, {}).setdefault(line.step, []).append(line)
    return lines


def _steps_of_cycles(
    view: Snapshot, run: RunDetail, cycles: list[CycleStatus]
) -> list[list[StepStatus]]:
    steps = []
    for cycle in cycles:
        found = trigger_queries.by_id(view, cycle.id, count_ahead=False)
        own = (row for row in (found.cycles if found else ()) if row["run_id"] == run.id)
        attempts = (one for one in map(courses.attempt, own) if one.started_at == cycle.started_at)
        steps.append(next((one.steps for one in attempts), []))
    return steps


@get("/runs/{run_id:str}")
async def run_page(gateway: Backend, request: AnyRequest, run_id: FromPath[str]) -> Page:
    run = await runs.detail_of(gateway, access(request), run_id)
    running = gateway.projection.read(lambda view: run_queries.cycles_in_progress(view, run))
    cycles, members = list[CycleStatus](), dict[str | None, list[str]]()
    for one in run.triggers:
        members.setdefault(one.batch, []).append(one.id)
        cycles += [one] if one.batch in (None, one.id) else ()
    steps = await gateway.projection.search(lambda view: _steps_of_cycles(view, run, cycles))
    shown = {"cycles": cycles, "members": members, "steps": steps, "running": running}
    return page(request, "run", run=run, lines=_by_cycle(run), **shown)


handlers = [run_page]
