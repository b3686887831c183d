"""Names what is wrong with a running installation, and what to do."""

import shutil
import sqlite3
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Literal

from litestar import Router, get
from msgspec.structs import replace

from tidegate.basics import times, wall_clock
from tidegate.basics.statuses import Status
from tidegate.basics.units import GIB
from tidegate.model.stop_reasons import is_failure, without_cause
from tidegate.project import local_values
from tidegate.project.definitions import longest_wait
from tidegate.replies import Finding, Page
from tidegate.service import process_starts
from tidegate.service.settings import SERVICES
from tidegate.store import run_counts, streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, access
from tidegate_gateway.api.metrics import store_use
from tidegate_gateway.monitoring import outboxes, process_reports
from tidegate_gateway.projection import backlogs, flows, losses
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.snapshot import Snapshot

_EFFECT_IF_MISSING = {
    "gateway": "nothing is accepted",
    "scheduler": "schedules and delayed triggers do not fire",
    "runner": "no step runs",
    "queue": "nothing is purged, and emitted events do not reach their topics",
}
_LONG_WAIT = 300
_LONG_IN_OUTBOX = 60
_NEARLY_FULL = 0.95
_MAKE_ROOM = "lower payload_retention, work off or discard backlogs, or raise --max-store"
_MANY_RETRYING = 100
_LARGE_LAG = 10_000
_IF_IT_LASTS = "if it lasts, read the gateway's log"
_MANY_RESTARTS = 3
_SILENT_NANOSECONDS = 4 * 10**9
_FAR_BEHIND = 1000
_IDS_SHOWN = 20
_AFTER_LOSS = {
    streams.TRIGGERS: (
        "have senders repeat what `tidegate tail --after 0 --type LogDamaged --json` lists"
    ),
    streams.RUNS: "the cycles whose outcomes were lost have run again",
    streams.DEFINITIONS: "apply the file again, and repeat the last edits and discards",
}

# The most urgent kinds come first.
Kind = Literal[
    "stopped", "failing", "held", "parked", "retrying", "slow", "webhook", "topic", "off"
]


class Concern(Finding, kw_only=True):
    """A finding about one flow, webhook or topic. The console leads from it to the action."""

    kind: Kind
    name: str
    count: int = 0


async def _broker(gateway: Gateway) -> AsyncIterator[Finding]:
    log, catalog = gateway.service.log, gateway.service.catalog.current
    yield Finding("ok", "the broker answers")
    stores = await store_use(log)
    for name, used in stores.items():
        if used > 0.8:
            what = f"the store for {name} is {used:.0%} full"
            yield Finding("problem" if used > _NEARLY_FULL else "warning", what, _MAKE_ROOM)
    running = [report.service for report in await process_reports.take(gateway.service)]
    copies = gateway.service.settings.copies
    services = {name: _service(name, running.count(name), copies.get(name)) for name in SERVICES}
    for service in services.values():
        yield service
    for name, waiting in (await outboxes.of_all(log, catalog)).items():
        if finding := _outbox(name, waiting, services["queue"], max(stores.values())):
            yield finding
    # These two send no reports. Each gateway has a projector, and each copy of the log a broker.
    running += ["projector"] * running.count("gateway")
    running += ["broker"] * (await log.info(streams.DEFINITIONS)).config.num_replicas
    for process, count in (await process_starts.recent(log)).items():
        if count - running.count(process) >= _MANY_RESTARTS:
            window = process_starts.WINDOW_SECONDS
            what = f"the {process} keeps restarting: {count} starts in {window} s"
            yield Finding("problem", what, "its log has the cause")
    async for finding in _replicas(log):
        yield finding
    lag = await gateway.projection.lag()
    if lag and await gateway.projection.stands_still():
        advice = "triggers run meanwhile. After an erasure, wait; else kill the projector"
        yield Finding("warning", "status does not follow the log", advice)
    elif lag > _LARGE_LAG:
        yield Finding("warning", f"status is {lag} events behind the log", _IF_IT_LASTS)
    if (plan := catalog.general.plan_for()) and plan.monthly_runs is not None and not plan.metered:
        counter = await run_counts.load(log, times.month(wall_clock.now(), catalog.timezone)[0])
        if counter.runs >= plan.monthly_runs:
            advice = "raise monthly_runs, or set metered = true"
            yield Finding("problem", "the plan's monthly runs are used up", advice)


def _service(name: str, running: int, under_up: int | None) -> Finding:
    if running >= (under_up or 1):
        return Finding("ok", f"{name}: {running} running")
    advice = f"start `tidegate serve {name}`, or read its log"
    if under_up:
        advice = "the output of `up` says why. It replaces one that ends or hangs for a minute"
    if running:
        return Finding("warning", f"{name}: {running} of {under_up} running", advice)
    return Finding("problem", f"no {name} is running, so {_EFFECT_IF_MISSING[name]}", advice)


def _outbox(flow: str, waiting: outboxes.Waiting, relay: Finding, used: float) -> Finding | None:
    if not waiting.events:
        return None
    count = f"{'' if waiting.is_exact else 'at least '}{waiting.events:,}"
    what = f"flow {flow} has emitted events that wait for their topics: {count}"
    if relay.level == "problem":
        return Finding("problem", what, f"{relay.advice}; none is lost")
    if used > _NEARLY_FULL:
        return Finding("problem", what, f"{_MAKE_ROOM}; none is lost")
    if waiting.oldest_seconds > _LONG_IN_OUTBOX:
        what += f", the oldest for {waiting.oldest_seconds / 60:.0f} min"
        return Finding("warning", what, "read the queue service's log")
    return None


async def _replicas(log: Log) -> AsyncIterator[Finding]:
    sick: dict[str, str] = {}
    for stream in streams.ALL:
        info = await log.info(stream)
        followers = info.cluster.replicas if info.cluster else []
        if len(followers) + 1 < info.config.num_replicas:
            sick[stream] = f"{stream} has {len(followers) + 1} of its copies left"
        for node in followers:
            if node.offline or node.active > _SILENT_NANOSECONDS:
                sick[node.name] = f"the broker's node {node.name} does not answer its cluster"
            elif not node.current and node.lag > _FAR_BEHIND:
                sick.setdefault(node.name, f"the broker's node {node.name} lacks recent writes")
    for what in sick.values():
        advice = "start or reconnect the node, and read its log; one more loss stops the cluster"
        yield Finding("problem", what, advice)


def _troubles(gateway: Gateway) -> Iterator[Finding]:
    by_cause: dict[tuple[str, str], list[str]] = {}
    for trouble in gateway.service.connection.troubles.current():
        by_cause.setdefault((trouble.cause, trouble.advice), []).append(trouble.what)
    for (cause, advice), whats in by_cause.items():
        yield Finding("problem", f"{', '.join(dict.fromkeys(whats))}: {cause}", advice)


def _losses(view: Snapshot) -> Iterator[Finding]:
    now = wall_clock.now()
    for loss in losses.since(view, now - timedelta(days=30)):
        when = loss.noticed_at.isoformat(timespec="seconds")
        what = f"a damaged store lost {loss.events} events of {loss.stream}, noticed at {when}"
        if loss.unfinished:
            some = ", ".join(loss.unfinished[:_IDS_SHOWN])
            what += f"; {len(loss.unfinished)} triggers had not run: {some}"
        advice = f"check the disk; {_AFTER_LOSS[loss.stream]}"
        yield Finding("problem" if (now - loss.noticed_at).days < 1 else "warning", what, advice)


def _flows(view: Snapshot) -> Iterator[Finding]:
    for name, backlog in backlogs.of_all(view).items():
        flow = view.catalog.flows[name]
        definition, about = flow.definition, partial(Concern, name=name)
        waiting = f"{backlog.waiting} waiting"
        waiting += f" in topic {definition.topic}" if definition.topic else ""
        meant = longest_wait(definition.gathering) if definition.gathering else 0
        if reason := backlog.inactive_because:
            failed = is_failure(reason)
            what = f"flow {name} is inactive, with {waiting}: {reason}"
            advice = f"{'fix the cause, then ' if failed else ''}`tidegate activate {name}`"
            yield about(
                "problem" if failed else "warning",
                what,
                advice,
                kind="stopped" if failed else "off",
            )
        elif backlog.saturated:
            what = f"flow {name} takes no new key while {backlog.retrying:,} keys wait for a retry"
            advice = f"fix what `tidegate runs {name}` shows; `tidegate activate {name}` tries all"
            yield about("problem", what, advice, kind="retrying")
        elif backlog.retrying >= _MANY_RETRYING:
            what = f"flow {name} is retrying {backlog.retrying:,} keys"
            yield about(
                "warning", what, f"`tidegate runs {name}` shows the errors", kind="retrying"
            )
        elif (
            definition.schedule
            and (run := flows.last_run(view, flow))
            and run.status is Status.ERROR
        ):
            what = f"flow {name} runs on a schedule, and its last run failed: {run.error}"
            advice = f"fix the cause, then wait for the next tick or `tidegate run {name}`"
            yield about("problem", what, advice, kind="failing")
        elif backlog.oldest_seconds > _LONG_WAIT + meant and not definition.schedule:
            minutes = backlog.oldest_seconds / 60
            what = f"flow {name} has {waiting}, the oldest for {minutes:.0f} min"
            advice = f"`tidegate status --flow {name} --status queued` says why"
            yield about("warning", what, advice, kind="slow")
        if backlog.held:
            advice = (
                f"`tidegate held {name}` lists them; then `tidegate retry ID` or"
                f" `tidegate discard ID`, or `tidegate activate {name}` to try them all"
            )
            what = f"flow {name} has held keys: {backlog.held}"
            yield about("warning", what, advice, kind="held", count=backlog.held)
    for name, count in backlogs.parked(view).items():
        advice = f"`tidegate replay --flow {name} --status error`, or discard them"
        what = f"flow {name} has parked triggers: {count}"
        yield Concern("warning", what, advice, kind="parked", name=name, count=count)


def _keys(view: Snapshot) -> Iterator[Finding]:
    for name, webhook in view.catalog.webhooks.items():
        if webhook.definition.key and backlogs.lack_their_key(view, webhook):
            kind: Kind = "topic" if webhook.is_topic else "webhook"
            items = "events" if webhook.is_topic else "deliveries"
            wanted = " or ".join(webhook.definition.key_selectors)
            what = f"{kind} {name} finds no {wanted} in its latest {items}"
            effect = "end no pause" if name in view.catalog.awaited else "run one at a time"
            yield Concern(
                "warning", f"{what}, so they {effect}", "check its `key`", kind=kind, name=name
            )


def _projected(view: Snapshot) -> list[Finding]:
    return [*_losses(view), *_flows(view), *_keys(view)]


async def _webhooks(gateway: Gateway) -> AsyncIterator[Finding]:
    catalog = gateway.service.catalog.current
    refusals, lately = await gateway.refusals.of(), wall_clock.now() - timedelta(hours=1)
    for name, webhook in catalog.addressed.items():
        about = partial(Concern, kind="webhook", name=name)
        if closed := catalog.closed.get(webhook.id):
            what = f"webhook {name} answers 410: {closed.reason}"
            yield about("problem", what, "attach or activate a flow")
        elif catalog.is_unattached(webhook):
            advice = "attach one, or a policy will deactivate it"
            yield about("warning", f"webhook {name} feeds no flow", advice)
        if last := next((one for one in refusals.get(webhook.id, ()) if one.time > lately), None):
            what = f"webhook {name} refused a sender with {last.status}: {last.reason}"
            ours = last.status >= 500 or last.status == 410
            advice = "mend that, then have it sent again" if ours else "check the sender's settings"
            yield about("warning", what, advice)


def _settings(gateway: Gateway) -> Iterator[Finding]:
    for fault in local_values.faults(gateway.service.catalog.current.project, gateway.secrets):
        yield Finding("problem", str(fault), "put that right where the gateway reads it")
    if gateway.service.settings.accept_unsynced:
        what = "the broker is not checked to sync, so a power cut can lose triggers"
        yield Finding("warning", what, "set `sync_interval: always` and drop --accept-unsynced")


def low_disk(data: Path) -> Iterator[Finding]:
    if (free := shutil.disk_usage(data).free) < GIB:
        yield Finding("problem", f"only {free >> 20} MiB are free for {data}", "free some space")


@get("/doctor", summary="What is wrong, and what to do")
async def doctor(gateway: Backend, request: AnyRequest) -> Page[Finding]:
    found = await findings(gateway, access(request))
    return Page([Finding(one.level, one.what, one.advice) for one in found], None)


async def _processes(gateway: Gateway) -> list[Finding]:
    try:
        return [finding async for finding in _broker(gateway)]
    except Unavailable as error:
        advice = "start the broker; under `up`, read broker/nats.log in the data folder"
        return [Finding("problem", f"senders get 503: {error}", advice)]


async def findings(gateway: Gateway, asker: Access, *, recent: bool = False) -> list[Finding]:
    """Asking every process is slow. With `recent`, their answers may be a few seconds old."""
    ask = partial(_processes, gateway)
    found = [*await (gateway.checkup.get(ask) if recent else ask()), *_troubles(gateway)]
    try:
        found += await gateway.projection.search(_projected)
    except (Behind, sqlite3.DatabaseError) as error:
        found.append(Finding("warning", f"flows are not checked: {error}", _IF_IT_LASTS))
    found += [finding async for finding in _webhooks(gateway)]
    found += [*_settings(gateway), *low_disk(gateway.service.settings.data)]
    return [one if asker.private else replace(one, what=without_cause(one.what)) for one in found]


router = Router("/", route_handlers=[doctor], tags=["health"])
