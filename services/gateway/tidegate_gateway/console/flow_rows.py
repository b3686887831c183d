"""Searches, filters and sorts flows, and words how each starts and what switching it off does."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tidegate.basics.statuses import Status
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow
from tidegate.model.stop_reasons import is_failure
from tidegate.project.definitions import Flow
from tidegate.project.schedules import sentences
from tidegate.replies import FlowStatus, RunStatus
from tidegate_gateway.access.roles import Access
from tidegate_gateway.projection import backlogs, flows, unfinished
from tidegate_gateway.projection.snapshot import Snapshot

State = Literal["active", "inactive", "failing"]
Start = Literal["webhook", "topic", "schedule", "url"]
Order = Literal["name", "waiting", "latest"]


class Wanted(NamedTuple):
    q: str = ""
    state: State | None = None
    starts: Start | None = None
    sort: Order = "name"


class Row(NamedTuple):
    flow: FlowStatus
    starts: str
    last_run: RunStatus | None


def _ways(definition: Flow) -> dict[Start, object]:
    trigger = definition.url_trigger
    return {
        "webhook": definition.webhook,
        "topic": definition.topic,
        "schedule": definition.schedule,
        "url": trigger and trigger.mode != "off",
    }


def matching(view: Snapshot, wanted: Wanted) -> list[AppliedFlow]:
    words = wanted.q.casefold().split()
    in_state = _in_state(view, wanted.state)
    found = [
        flow
        for name, flow in sorted(view.catalog.flows.items())
        if all(word in f"{name} {flow.definition.source or ''}".casefold() for word in words)
        and (wanted.starts is None or _ways(flow.definition)[wanted.starts])
        and in_state(flow)
    ]
    if wanted.sort == "waiting":
        found.sort(key=lambda flow: -unfinished.count(view, flow))
    elif wanted.sort == "latest":
        found.sort(key=lambda flow: -_last_ran(view, flow))
    return found


def _last_ran(view: Snapshot, flow: AppliedFlow) -> float:
    run = flows.last_run(view, flow)
    return run.started_at.timestamp() if run else 0


def _in_state(view: Snapshot, state: State | None) -> Callable[[AppliedFlow], bool]:
    if state != "failing":
        return lambda flow: state in (None, "inactive" if view.why_inactive(flow) else "active")
    open_failures = {*backlogs.parked(view), *backlogs.held(view)}

    def fails(flow: AppliedFlow) -> bool:
        run = flows.last_run(view, flow)
        failed = run is not None and run.status is Status.ERROR
        return failed or flow.name in open_failures or is_failure(view.why_inactive(flow))

    return fails


def row(view: Snapshot, asker: Access, flow: AppliedFlow, base_url: str = "") -> Row:
    run = flows.last_run(view, flow)
    status = asker.flow(flows.flow_status(view, flow, base_url))
    return Row(status, _starts(view.catalog, asker, flow), run and asker.run(run))


def _starts(catalog: Catalog, asker: Access, flow: AppliedFlow) -> str:
    definition, words = flow.definition, []
    if definition.schedule:
        table = catalog.timetable(flow) if asker.admin else None
        words.append(sentences.describe(definition.schedule, table, "en") if table else "Schedule")
    elif definition.gathering and asker.admin:
        words.append("In batches" if definition.batch else "Debounced")
    if definition.source:
        words.append(f"{'topic' if definition.topic else 'webhook'} {definition.source}")
    if _ways(definition)["url"]:
        words.append("URL trigger")
    return " · ".join(words) or "By hand"


class WhileOff(NamedTuple):
    """Says in sentences what an inactive flow keeps for later, and what it does not."""

    kept: str
    lost: str


def while_off(definition: Flow) -> WhileOff:
    kept, lost = [], []
    if definition.source:
        kept.append(f"{'Events' if definition.topic else 'Deliveries'} are stored, and wait.")
    if definition.url_trigger and _ways(definition)["url"]:
        if definition.url_trigger.queues_when_busy:
            kept.append("Calls to its URL are stored, and wait.")
        else:
            lost.append("Calls to its URL are refused with 409.")
    if definition.schedule:
        lost.append("Its schedule's ticks are dropped, and are not caught up.")
    return WhileOff(" ".join(kept), " ".join(lost))
