"""`/hooks/<path>`: checks a delivery, stores it, and only then says yes."""

import asyncio
import contextlib
import time
from functools import partial

import msgspec
from msgspec.structs import replace

from tidegate import responses, streams, subjects, units
from tidegate.answers import Duplicate, Unavailable
from tidegate.catalog import Catalog
from tidegate.definitions import Verify
from tidegate.events import AppliedWebhook, TriggerEvent, TriggerReceived
from tidegate.forms import BadForm
from tidegate.log import TIMEOUT
from tidegate.responses import Response
from tidegate.service import Service
from tidegate_gateway import asgi, counters, handshakes, inspection
from tidegate_gateway.bodies import Body
from tidegate_gateway.flow_replies import FlowReplies
from tidegate_gateway.incoming import Incoming
from tidegate_gateway.inspection import Findings
from tidegate_gateway.intake import Intake
from tidegate_gateway.problems import Refuse
from tidegate_gateway.projection import triggers
from tidegate_gateway.projection.reader import Behind, Projection
from tidegate_gateway.rates import Rates
from tidegate_gateway.refusals import Refusals
from tidegate_gateway.signatures import Delivery

PREFIX = "/hooks/"
REFUSALS = (Refuse, BadForm, Unavailable, TimeoutError)
_UNKNOWN = "there is no webhook at this address"
_ALLOW = {"Allow": "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"}


class Hooks:
    def __init__(
        self, service: Service, intake: Intake, refusals: Refusals, projection: Projection
    ) -> None:
        self._service = service
        self._catalog = service.catalog
        self._intake = intake
        self._refusals = refusals
        self._projection = projection
        self._rates = Rates(service.log)
        self._replies = FlowReplies(service)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        request = Incoming(scope, receive)
        path = scope["path"][len(PREFIX) :].rstrip("/")
        try:
            catalog, webhook = await self._intake.find(lambda c: self._find(c, path, request))
            if request.only_looks:
                return await asgi.reply(send, 200, headers=_ALLOW)
            answer = await self.take(catalog, webhook, request)
        except REFUSALS as error:
            refusal = self.refused(self._catalog.current.webhooks_by_path.get(path), error)
        else:
            if isinstance(answer, Response):
                return await asgi.reply(send, answer.status, answer.body, answer.headers)
            return await asgi.reply(send, 200, answer)
        await request.skip_body()
        return await asgi.refuse(send, refusal)

    def refused(self, webhook: AppliedWebhook | None, error: Exception) -> Refuse:
        refusal = Refuse(503, f"cannot store the trigger now: {error}")
        if isinstance(error, Refuse | BadForm):
            refusal = error if isinstance(error, Refuse) else Refuse(400, str(error))
        if webhook:
            self._refusals.note(webhook.id, refusal.status, refusal.detail)
        counters.refused.labels("webhook", webhook.name if webhook else "", refusal.status).inc()
        return refusal

    def _find(self, catalog: Catalog, path: str, request: Incoming) -> AppliedWebhook:
        webhook = catalog.webhooks_by_path.get(path)
        if webhook is None:
            raise Refuse(404, _UNKNOWN)
        if not request.only_looks:
            self._intake.check_token(catalog, webhook.definition.token, request)
        return webhook

    async def take(
        self, catalog: Catalog, webhook: AppliedWebhook, request: Incoming
    ) -> bytes | Response:
        definition, began = webhook.definition, time.monotonic()
        if webhook.id in catalog.closed and webhook.id in (await self._catalog.catch_up()).closed:
            raise Refuse(410, "this webhook is deactivated")
        event, body = await self._intake.receive(
            catalog, request, definition.max_body, "webhook", keep_packed=bool(definition.verify)
        )
        with contextlib.closing(body):
            found = Findings()
            if inspection.is_needed(webhook):
                found = await self._inspect(catalog, webhook, request, event, body)
            if found.handshake:
                return found.handshake
            if limit := _rate_limit(catalog, webhook):
                await self._check_rate(webhook, limit)
            if found.redacted is not None:
                event = body.replace(event, found.redacted)
            # A slow upload can outlast its webhook, and would then wait for ever.
            current = self._catalog.current.webhooks_by_id.get(webhook.id)
            if current is None:
                raise Refuse(404, _UNKNOWN)
            queue = subjects.webhook_queue(webhook.id, found.order_key % current.definition.lanes)
            event = replace(event, webhook=webhook.name, key=found.order_key)
            try:
                if definition.reply == "flow":
                    return await self._ask_flow(webhook, queue, event, body, found, began)
                await self._intake.store(queue, event, body, key=found.dedupe_key)
            except Duplicate as repeat:
                first = await self._first_id(repeat.seq)
                return msgspec.json.encode(
                    {"triggerId": first, "status": "QUEUED", "duplicate": True}
                )
        return _accepted(event)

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
            check_token = partial(self._check_verify_token, catalog, verify)
            small = body.inline
            if answer := handshakes.unsigned(
                verify, request.method, request.query, small, check_token
            ):
                return Findings(answer)
            keys = self._intake.keys(catalog, verify.secrets)
            url = self._public_url(webhook, verify, request) if verify.scheme == "twilio" else ""
        delivery = Delivery(request.headers, b"", url, time.time())
        return await self._intake.inspect(
            event, body, lambda r: inspection.inspect(webhook, r, keys, delivery, body.packed())
        )

    def _check_verify_token(self, catalog: Catalog, verify: Verify, given: str) -> None:
        token = given.encode(errors="surrogateescape")
        if not (verify.verify_token and self._intake.right(catalog, verify.verify_token, [token])):
            raise Refuse(401, "hub.verify_token does not match verify_token")

    def _public_url(self, webhook: AppliedWebhook, verify: Verify, request: Incoming) -> str:
        base = self._service.settings.public_url
        if not (url := verify.url or (base and webhook.url(base.rstrip("/")))):
            raise Refuse(503, "the twilio scheme needs verify.url, or the gateway's --public-url")
        return f"{url}?{request.query}" if request.query else url

    async def _check_rate(self, webhook: AppliedWebhook, limit: int) -> None:
        if not await asyncio.wait_for(self._rates.admit(webhook.id, limit), TIMEOUT):
            raise Refuse(429, f"more than {limit} deliveries in a second", {"Retry-After": "1"})

    async def _ask_flow(
        self,
        webhook: AppliedWebhook,
        queue: str,
        event: TriggerReceived,
        body: Body,
        found: Findings,
        began: float,
    ) -> bytes | Response:
        definition = webhook.definition
        slack = definition.verify and definition.verify.scheme == "slack"
        deadline = began + units.seconds(definition.reply_timeout or ("2500ms" if slack else "30s"))
        with self._replies.expect(event.trigger_id) as reply:
            event = replace(event, reply_to=self._replies.gateway)
            await self._intake.store(queue, event, body, key=found.dedupe_key)
            if self._catalog.current.active_lanes(queue):
                await asyncio.wait([reply], timeout=max(deadline - time.monotonic(), 0))
        if reply.done() and not reply.cancelled():
            return reply.result() or _accepted(event)
        late = definition.timeout_reply
        return responses.build(late.status, late.headers, late.body) if late else _accepted(event)

    async def _first_id(self, seq: int) -> str | None:
        """None only if the first delivery's history has expired within the dedupe window."""
        if entry := await self._service.log.at(streams.TRIGGERS, seq):
            return entry.expect(TriggerEvent).trigger_id
        with contextlib.suppress(Behind):
            first = self._projection.read(lambda view: triggers.at(view, seq))
            return first.id if first else None
        return None


def _rate_limit(catalog: Catalog, webhook: AppliedWebhook) -> int | None:
    plan, limit = catalog.general.plan_for(), webhook.definition.rate_limit
    return min(plan.rate_limit, limit or plan.rate_limit) if plan and plan.rate_limit else limit


def _accepted(event: TriggerReceived) -> bytes:
    return b'{"triggerId":"%s","status":"QUEUED"}' % event.trigger_id.encode()
