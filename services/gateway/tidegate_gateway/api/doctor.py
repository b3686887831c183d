"""Names what is wrong with a running installation, and what to do."""

import shutil
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from litestar import Router, get

from tidegate import times, usage
from tidegate.apply import missing_tokens
from tidegate.log import Unavailable
from tidegate.replies import Finding, Page
from tidegate.units import GIB
from tidegate_gateway import census
from tidegate_gateway.api.backend import Backend, Gateway
from tidegate_gateway.api.metrics import store_use
from tidegate_gateway.projection import backlogs
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.snapshot import Snapshot

_WITHOUT = {
    "gateway": "nothing is accepted",
    "scheduler": "schedules and delayed triggers do not fire",
    "runner": "no step runs",
    "queue": "nothing is purged",
}
_LONG_WAIT = 300
_LARGE_LAG = 10_000


async def _broker(gateway: Gateway) -> list[Finding]:
    log, catalog = gateway.service.log, gateway.service.catalog.current
    found = [Finding("ok", "the broker answers")]
    for name, used in (await store_use(log)).items():
        if used > 0.8:
            advice = "lower payload_retention, work off or discard backlogs, or raise --max-store"
            found.append(
                Finding(
                    "problem" if used > 0.95 else "warning",
                    f"the store for {name} is {used:.0%} full",
                    advice,
                )
            )
    running = [report.service for report in await census.take(log)]
    for service, effect in _WITHOUT.items():
        if service in running:
            found.append(Finding("ok", f"{service}: {running.count(service)} running"))
        else:
            found.append(
                Finding(
                    "problem",
                    f"no {service} is running, so {effect}",
                    f"start `tidegate serve {service}`, or read its log",
                )
            )
    if (lag := await gateway.projection.lag()) > _LARGE_LAG:
        found.append(
            Finding(
                "warning",
                f"status is {lag} events behind the log",
                "wait; if it does not shrink, look for projector_failed in the gateway's log",
            )
        )
    if (plan := catalog.general.plan_for()) and plan.monthly_runs is not None and not plan.metered:
        counter = await usage.load(log, times.month(datetime.now(UTC), catalog.timezone)[0])
        if counter.runs >= plan.monthly_runs:
            found.append(
                Finding(
                    "problem",
                    "the plan's monthly runs are used up",
                    "raise monthly_runs, or set metered = true",
                )
            )
    return found


def _flows(view: Snapshot) -> Iterator[Finding]:
    for name, backlog in backlogs.of_all(view).items():
        if reason := backlog.inactive_because:
            failed = reason.startswith("trigger ")
            advice = f"{'fix the cause, then ' if failed else ''}`tidegate activate {name}`"
            yield Finding(
                "problem" if failed else "warning",
                f"flow {name} is inactive, with {backlog.waiting} waiting: {reason}",
                advice,
            )
        elif (
            backlog.oldest_seconds > _LONG_WAIT and not view.catalog.flows[name].definition.schedule
        ):
            minutes = backlog.oldest_seconds / 60
            what = f"flow {name} has {backlog.waiting} waiting, the oldest for {minutes:.0f} min"
            yield Finding(
                "warning", what, f"`tidegate status --flow {name} --status queued` says why"
            )
    for name, count in backlogs.parked(view).items():
        yield Finding(
            "warning",
            f"flow {name} has parked triggers: {count}",
            f"`tidegate replay --flow {name} --status error`, or discard them",
        )


async def _webhooks(gateway: Gateway) -> list[Finding]:
    catalog, found = gateway.service.catalog.current, []
    refusals, lately = await gateway.refusals.of(), datetime.now(UTC) - timedelta(hours=1)
    for name, webhook in catalog.webhooks.items():
        if closed := catalog.closed.get(webhook.id):
            found.append(
                Finding(
                    "problem",
                    f"webhook {name} answers 410: {closed.reason}",
                    "attach or activate a flow",
                )
            )
        elif not catalog.attached(webhook):
            found.append(
                Finding(
                    "warning",
                    f"webhook {name} feeds no flow",
                    "attach one, or a policy will deactivate it",
                )
            )
        for last in [refusal for refusal in refusals.get(webhook.id, ()) if refusal.time > lately][
            :1
        ]:
            found.append(
                Finding(
                    "warning",
                    f"webhook {name} refused a sender with {last.status}: {last.reason}",
                    "check the sender's settings",
                )
            )
    return found


def _settings(gateway: Gateway) -> Iterator[Finding]:
    settings = gateway.service.settings
    for fault in missing_tokens(gateway.service.catalog.current.project, gateway.secrets):
        yield Finding("problem", str(fault), "give the gateway that secret")
    if settings.accept_unsynced:
        yield Finding(
            "warning",
            "the broker is not checked to sync, so a power cut can lose triggers",
            "set `sync_interval: always` and drop --accept-unsynced",
        )
    if (free := shutil.disk_usage(settings.data).free) < GIB:
        yield Finding(
            "problem", f"only {free >> 20} MiB are free for {settings.data}", "free some disk space"
        )


@get("/doctor", summary="What is wrong, and what to do")
async def doctor(gateway: Backend) -> Page[Finding]:
    try:
        found = await _broker(gateway)
    except Unavailable as error:
        found = [
            Finding(
                "problem",
                f"senders get 503: {error}",
                "start the broker; under `up`, read broker/nats.log in the data folder",
            )
        ]
    try:
        found += await gateway.projection.search(lambda view: list(_flows(view)))
    except Behind as error:
        found.append(
            Finding(
                "warning", str(error), "if it lasts, look for projector_failed in the gateway's log"
            )
        )
    return Page([*found, *await _webhooks(gateway), *_settings(gateway)], None)


router = Router("/", route_handlers=[doctor], tags=["health"])
