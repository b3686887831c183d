"""Serves `/hooks/<path>`: checks a delivery, stores it, and only then acknowledges it."""

import asyncio
import contextlib
import sqlite3
import time
from functools import partial

from msgspec.structs import replace

from tidegate.basics import units, wall_clock
from tidegate.bodies import flow_responses
from tidegate.bodies.forms import BadForm
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedWebhook, TriggerEvent, TriggerReceived
from tidegate.project import labels
from tidegate.project.definitions import Verify, Webhook
from tidegate.service.life_cycle import Service
from tidegate.store import streams
from tidegate.store.errors import Duplicate, Unavailable
from tidegate.store.log import TIMEOUT
from tidegate_gateway.http import asgi
from tidegate_gateway.http.bodies import Body
from tidegate_gateway.http.incoming import Incoming
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress import cors, handshakes, inspection, intake_metrics, receipts
from tidegate_gateway.ingress.inspection import Findings
from tidegate_gateway.ingress.intake import Intake
from tidegate_gateway.ingress.rates import Rates
from tidegate_gateway.ingress.receipts import Receipt
from tidegate_gateway.ingress.refusal_history import RefusalHistory
from tidegate_gateway.ingress.signatures import Delivery
from tidegate_gateway.ingress.waiting_senders import WaitingSenders
from tidegate_gateway.projection import triggers
from tidegate_gateway.projection.reader import Behind, Projection

PREFIX = "/hooks/"
REFUSALS = (HttpError, BadForm, Unavailable, TimeoutError)
_UNKNOWN = "there is no webhook at this address"
# Slack, Zoom and Graph wait only 3 s, so a repeat waits this long for the first delivery's status.
_STATUS_SECONDS = 1.0
# Some senders, such as Twilio, give their password only once they have been asked for it.
_ASK_FOR_BASIC = {"WWW-Authenticate": 'Basic realm="tidegate", Bearer'}


class Hooks:
    def __init__(
        self, service: Service, intake: Intake, refusals: RefusalHistory, projection: Projection
    ) -> None:
        self._service = service
        self._catalog = service.catalog
        self._intake = intake
        self._refusals = refusals
        self._projection = projection
        self._rates = Rates(service.log)
        self._senders = WaitingSenders(service)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        request = Incoming(scope, receive)
        path = scope["path"][len(PREFIX) :].rstrip("/")
        try:
            catalog, webhook = await self._intake.find(lambda c: self._find(c, path, request))
            if request.only_looks:
                send = _to_browsers(webhook, request, send)
                return await asgi.reply(send, 200, headers=_allow(webhook.definition))
            receipt = await self.take(catalog, webhook, request)
        except REFUSALS as error:
            known = self._catalog.current.webhooks_by_path.get(path)
            refusal, send = self.refused(known, error), _to_browsers(known, request, send)
        else:
            trigger_id, body, status, headers = receipt
            send = _to_browsers(webhook, request, send)
            return await asgi.reply(send, status, body, headers, trigger_id)
        await request.skip_body()
        return await asgi.refuse(send, refusal)

    def refused(self, webhook: AppliedWebhook | None, error: Exception) -> HttpError:
        refusal = HttpError(503, f"cannot store the trigger now: {error}")
        if isinstance(error, HttpError | BadForm):
            refusal = error if isinstance(error, HttpError) else HttpError(400, str(error))
        if webhook:
            self._refusals.note(webhook.id, refusal.status, refusal.detail)
        name = webhook.name if webhook else ""
        intake_metrics.refused.labels("webhook", name, refusal.status).inc()
        return refusal

    def _find(self, catalog: Catalog, path: str, request: Incoming) -> AppliedWebhook:
        webhook = catalog.webhooks_by_path.get(path)
        if webhook is None:
            raise HttpError(404, _UNKNOWN)
        if not request.only_looks:
            token = webhook.definition.token
            self._intake.credentials.check_token(catalog, token, request, _ASK_FOR_BASIC)
        return webhook

    async def take(self, catalog: Catalog, webhook: AppliedWebhook, request: Incoming) -> Receipt:
        definition, began = webhook.definition, time.monotonic()
        if webhook.id in catalog.closed and webhook.id in (await self._catalog.catch_up()).closed:
            raise HttpError(410, "this webhook is deactivated")
        event, body = await self._intake.receive(
            catalog, request, definition.max_body, "webhook", keep_packed=bool(definition.verify)
        )
        with contextlib.closing(body):
            if definition.verify and (
                answer := self._unsigned(catalog, definition.verify, request, body)
            ):
                return Receipt.of(None, answer)
            # This comes after the handshakes, some of which use another method than deliveries.
            if definition.methods and request.method not in definition.allowed_methods:
                allowed = ", ".join(definition.allowed_methods)
                raise HttpError(405, f"this webhook takes only {allowed}", _allow(definition))
            found = Findings()
            if inspection.is_needed(webhook):
                found = await self._inspect(catalog, webhook, request, event, body)
            if found.handshake:
                return Receipt.of(None, found.handshake)
            if limit := _rate_limit(catalog, webhook):
                await self._check_rate(webhook, limit)
            if found.redacted is not None:
                event = body.replace(event, found.redacted)
            if found.labels and (request.dropped or found.redacted is not None):
                # Labels are stored as text, so they must come from the request as it is stored.
                read = partial(labels.read, definition.labels)
                found = found._replace(labels=await self._intake.inspect(event, body, read))
            # The webhook may have been removed during a slow upload, and no flow would take this.
            current = self._catalog.current.webhooks_by_id.get(webhook.id)
            if current is None:
                raise HttpError(404, _UNKNOWN)
            key, tail = found.order_key
            queue = subjects.webhook_queue(webhook.id, key % current.definition.lanes)
            event = replace(
                event, webhook=webhook.name, key=key, key_tail=tail, labels=found.labels
            )
            try:
                if definition.reply == "flow":
                    return await self._ask_flow(webhook, queue, event, body, found, began)
                await self._intake.store(queue, event, body, key=found.dedupe_key)
            except Duplicate as repeat:
                return await self._repeat(webhook, request, repeat.seq)
        return receipts.accepted(definition, request.content_type, event.trigger_id)

    async def _inspect(
        self,
        catalog: Catalog,
        webhook: AppliedWebhook,
        request: Incoming,
        event: TriggerReceived,
        body: Body,
    ) -> Findings:
        keys, url = [], ""
        if verify := webhook.definition.verify:
            keys = self._intake.credentials.keys(catalog, verify.secrets)
            url = self._public_url(webhook, verify, request) if verify.scheme == "twilio" else ""
        delivery = Delivery(request.headers, b"", url, wall_clock.seconds())
        # Dedupe and order keys are stored as hashes, so they may come from a secret value.
        headers, query = request.as_sent() if request.dropped else (event.headers, event.query)
        event = replace(event, webhook=webhook.name, headers=headers, query=query)
        return await self._intake.inspect(
            event, body, lambda r: inspection.inspect(webhook, r, keys, delivery, body.packed())
        )

    def _unsigned(
        self, catalog: Catalog, verify: Verify, request: Incoming, body: Body
    ) -> flow_responses.Response | None:
        check_token = partial(self._check_verify_token, catalog, verify)
        return handshakes.unsigned(verify, request.method, request.query, body.inline, check_token)

    def _check_verify_token(self, catalog: Catalog, verify: Verify, given: str) -> None:
        expected, token = verify.verify_token, given.encode(errors="surrogateescape")
        if not (expected and self._intake.credentials.matching(catalog, expected, [token])):
            raise HttpError(401, "hub.verify_token does not match verify_token")

    def _public_url(self, webhook: AppliedWebhook, verify: Verify, request: Incoming) -> str:
        base = self._service.settings.public_url
        if not (url := verify.url or (base and webhook.url(base.rstrip("/")))):
            detail = "the twilio scheme needs verify.url, or the gateway's --public-url"
            raise HttpError(503, detail)
        return f"{url}?{request.query}" if request.query else url

    async def _check_rate(self, webhook: AppliedWebhook, limit: int) -> None:
        if not await asyncio.wait_for(self._rates.admit(webhook.id, limit), TIMEOUT):
            raise HttpError(429, f"more than {limit} deliveries in a second", {"Retry-After": "1"})

    async def _ask_flow(
        self,
        webhook: AppliedWebhook,
        queue: str,
        event: TriggerReceived,
        body: Body,
        found: Findings,
        began: float,
    ) -> Receipt:
        definition = webhook.definition
        slack = definition.verify and definition.verify.scheme == "slack"
        deadline = began + units.seconds(definition.reply_timeout or ("2500ms" if slack else "30s"))
        with self._senders.expect(event.trigger_id) as responded:
            event = replace(event, reply_to=self._senders.gateway)
            await self._intake.store(queue, event, body, key=found.dedupe_key)
            if self._catalog.current.active_lanes(queue):
                await asyncio.wait([responded], timeout=max(deadline - time.monotonic(), 0))
        response = None
        if responded.done() and not responded.cancelled():
            response = responded.result()
        elif late := definition.timeout_reply:
            response = flow_responses.build(late.status, late.headers, late.body)
        if response:
            return Receipt.of(event.trigger_id, response)
        return receipts.accepted(definition, event.content_type, event.trigger_id)

    async def _repeat(self, webhook: AppliedWebhook, request: Incoming, seq: int) -> Receipt:
        first_id, status, current = None, None, False
        with contextlib.suppress(TimeoutError):
            current = await asyncio.wait_for(self._projection.catch_up(), _STATUS_SECONDS)
        with contextlib.suppress(Behind, sqlite3.DatabaseError):
            if found := self._projection.read(lambda v: triggers.by_seq(v, seq, count_ahead=False)):
                first = found.status
                first_id, status = first.id, first.status if current or first.status.final else None
        if not (status or current) and webhook.definition.reply == "flow":
            detail = "this is a repeat, and the first delivery's status is not known yet"
            raise HttpError(503, detail)
        if first_id is None and (entry := await self._service.log.at(streams.TRIGGERS, seq)):
            first_id = entry.expect(TriggerEvent).trigger_id
        return receipts.repeat(webhook.definition, request.content_type, first_id, status)


def _allow(webhook: Webhook) -> dict[str, str]:
    return {"Allow": ", ".join([*webhook.allowed_methods, "HEAD", "OPTIONS"])}


def _to_browsers(webhook: AppliedWebhook | None, request: Incoming, send: asgi.Send) -> asgi.Send:
    if webhook and webhook.definition.cors:
        return cors.allowing(webhook.definition, request, send)
    return send


def _rate_limit(catalog: Catalog, webhook: AppliedWebhook) -> int | None:
    plan, limit = catalog.general.plan_for(), webhook.definition.rate_limit
    return min(plan.rate_limit, limit or plan.rate_limit) if plan and plan.rate_limit else limit
