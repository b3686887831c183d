"""`/api/flow/v1`: starts a flow from a URL call, in the way that Synesty's clients expect."""

import contextlib
from datetime import timedelta
from string import punctuation
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from tidegate.basics.errors import Invalid
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow
from tidegate.project import overrides, templates, variables
from tidegate.project.definitions import UrlTrigger
from tidegate.service.life_cycle import Service
from tidegate.store import lanes, streams, waiting
from tidegate.store.errors import Conflict, Unavailable
from tidegate_gateway.http import asgi
from tidegate_gateway.http.incoming import Incoming
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress import intake_metrics, url_status
from tidegate_gateway.ingress.intake import Intake
from tidegate_gateway.projection.reader import Projection

PATHS = frozenset(f"{start}/api/flow/v1{end}" for start in ("", "/studio") for end in ("", "/"))
MAX_DELAY_MINUTES = 1440
_CONTROLS = (
    "id",
    "action",
    "runId",
    "delayMinutes",
    "overrideActualRuntime",
    "overrideLastRuntime",
)
# The address holds a token, and a GET that starts a run must not be answered from a cache.
_PRIVATE = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}
_JSON = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff", **_PRIVATE}
_BUSY = "an earlier trigger of this flow is still QUEUED or RUNNING"


class UrlTriggers:
    def __init__(self, service: Service, intake: Intake, projection: Projection) -> None:
        self._log = service.log
        self._catalog = service.catalog
        self._intake = intake
        self._projection = projection

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        request = Incoming(scope, receive)
        controls = request.take(_CONTROLS)
        polls = controls.get("action") == "status"
        try:
            catalog, (flow, trigger) = await self._intake.find(
                lambda catalog: self._find(catalog, controls.get("id"), request, polls)
            )
            if polls:
                polled, trusted = controls.get("runId"), bool(request.admitted)
                body = await url_status.answer(self._projection, flow, polled, trusted)
                return await asgi.reply(send, 200, body, _JSON)
            if request.only_looks:
                return await asgi.reply(send, 200, headers={"Allow": _allow(trigger), **_PRIVATE})
            run_id, status = await self._start(catalog, flow, trigger, request, controls)
        except (HttpError, Invalid, Unavailable) as error:
            await request.skip_body()
            url_id = None if polls else controls.get("id")
            return await self._refuse(send, _as_http_error(error), url_id)
        if trigger.mode == "redirect":
            return await _redirect(send, trigger.success_url or "", run_id)
        body = msgspec.json.encode({"runId": run_id, "status": status})
        return await asgi.reply(send, 200, body, _JSON, run_id)

    def _find(
        self, catalog: Catalog, url_id: str | None, request: Incoming, polls: bool
    ) -> tuple[AppliedFlow, UrlTrigger]:
        if not url_id:
            raise HttpError(400, "id: is missing from the query")
        flow = catalog.flows_by_url_id.get(url_id)
        trigger = flow.definition.url_trigger if flow else None
        if flow is None or trigger is None or trigger.mode == "off":
            raise HttpError(404, "there is no URL trigger with this id")
        if any(request.tokens) if polls else not request.only_looks:
            self._intake.credentials.check_token(catalog, trigger.token, request)
        return flow, trigger

    async def _refuse(self, send: asgi.Send, refusal: HttpError, url_id: str | None) -> None:
        flow = self._catalog.current.flows_by_url_id.get(url_id or "")
        trigger = flow.definition.url_trigger if flow else None
        intake_metrics.refused.labels("url", flow.name if flow else "", refusal.status).inc()
        if trigger and trigger.mode == "redirect" and trigger.error_url:
            return await _redirect(send, trigger.error_url, "")
        refusal.headers = refusal.headers | _PRIVATE
        return await asgi.refuse(send, refusal)

    async def _start(
        self,
        catalog: Catalog,
        flow: AppliedFlow,
        trigger: UrlTrigger,
        request: Incoming,
        controls: dict[str, str],
    ) -> tuple[str, Status]:
        allowed = _allow(trigger)
        if request.method not in allowed.split(", "):
            raise HttpError(405, f"the method must be one of {allowed}", {"Allow": allowed})
        if controls.get("action"):
            raise HttpError(400, 'action: must be "status" or left out')
        delay = _delay(controls)
        actual, last = (_flag(controls, f"override{what}Runtime") for what in ("Actual", "Last"))
        event, body = await self._intake.receive(catalog, request, trigger.max_body, "url")
        with contextlib.closing(body):
            table = overrides.slots(catalog.variables, flow.definition)
            event = replace(event, flow=flow.name)
            for (source, name, _), _ in request.dropped:
                mapped = overrides.url_mapping(flow.definition, table).values()
                if source == "parameter" and f"parameter:{name}" in mapped:
                    detail = f"{name}: holds the token or a secret, which cannot be stored"
                    raise HttpError(400, detail)
            await self._intake.inspect(
                event, body, lambda r: bool(overrides.find("url", flow.definition, table, r))
            )
            if flow.id not in self._catalog.current.flows_by_id:
                raise HttpError(404, "there is no URL trigger with this id")
            event = replace(
                event,
                due_at=event.received_at + delay if delay else None,
                actual_runtime=event.received_at if actual else None,
                sets_last_runtime=last,
            )
            after = None if trigger.queues_when_busy else await self._claim(flow)
            queue = subjects.call_queue(flow.id)
            if delay:
                queue, after = f"{subjects.delayed(flow.id)}.{event.trigger_id}", None
            try:
                await self._intake.store(queue, event, body, after)
            except Conflict:
                raise HttpError(403, _BUSY) from None
        return event.trigger_id, Status.SCHEDULED if delay else Status.QUEUED

    async def _claim(self, flow: AppliedFlow) -> int:
        """Returns the sequence to append after if the flow is idle, so only one caller wins."""
        last = await self._log.last(streams.TRIGGERS, subjects.call_queue(flow.id))
        catalog = await self._catalog.catch_up()
        states = {lane: (await lanes.head(self._log, lane)).state for lane in catalog.lanes(flow)}
        if catalog.why_inactive(flow, *states.values()):
            raise HttpError(409, "the flow is inactive")
        for lane, state in states.items():
            queues = catalog.queues(flow, lane)
            if await waiting.first_waiting(self._log, catalog, flow, state, queues):
                raise HttpError(403, _BUSY)
        return last.seq if last else 0


def _allow(trigger: UrlTrigger) -> str:
    return ", ".join(trigger.methods or ("GET", "POST")).upper()


def _delay(controls: dict[str, str]) -> timedelta:
    text = controls.get("delayMinutes", "").strip() or "0"
    is_number = text.isascii() and text.isdecimal() and len(text) < 9
    if not is_number or int(text) > MAX_DELAY_MINUTES:
        raise HttpError(400, f"delayMinutes: must be a whole number from 0 to {MAX_DELAY_MINUTES}")
    return timedelta(minutes=int(text))


def _flag(controls: dict[str, str], name: str) -> bool:
    try:
        return bool(variables.parse("boolean", controls.get(name) or "false"))
    except ValueError as error:
        raise HttpError(400, f"{name}: {error}") from None


def _as_http_error(error: HttpError | Invalid | Unavailable) -> HttpError:
    if isinstance(error, Invalid):
        return HttpError.invalid(error)
    if isinstance(error, HttpError) and error.status != 503:
        return error
    return HttpError(500, f"cannot do this now: {error}", {"Retry-After": "30"})


async def _redirect(send: asgi.Send, template: str, run_id: str) -> None:
    location = quote(templates.fill(template, lambda _name, _before: run_id), safe=punctuation)
    await asgi.reply(send, 303, headers={"Location": location, **_PRIVATE}, trigger_id=run_id)
