"""`/hooks/<path>`: checks a delivery, stores it, and only then says yes."""

import asyncio
from datetime import UTC, datetime

from tidegate import subjects, units
from tidegate.catalog import Catalog
from tidegate.events import AppliedWebhook, TriggerReceived
from tidegate.ids import new_id
from tidegate.live_catalog import LiveCatalog
from tidegate.log import TIMEOUT, Unavailable
from tidegate_gateway import asgi
from tidegate_gateway.incoming import Incoming
from tidegate_gateway.intake import Intake
from tidegate_gateway.problems import Refuse
from tidegate_gateway.refusals import Refusals

PREFIX = "/hooks/"
_ALLOW = {"Allow": "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"}


class Hooks:
    def __init__(self, catalog: LiveCatalog, intake: Intake, refusals: Refusals) -> None:
        self._catalog = catalog
        self._intake = intake
        self._refusals = refusals

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        request = Incoming(scope, receive)
        path = scope["path"][len(PREFIX) :].rstrip("/")
        try:
            catalog, webhook = await self._admit(path, request)
            if request.only_looks:
                return await asgi.reply(send, 200, headers=_ALLOW)
            trigger_id = await self._store(catalog, webhook, request)
        except Unavailable as error:
            refusal = Refuse(503, f"cannot store the trigger now: {error}")
        except Refuse as error:
            refusal = error
        else:
            accepted = b'{"triggerId":"%s","status":"QUEUED"}' % trigger_id.encode()
            return await asgi.reply(send, 200, accepted)
        if refused := self._catalog.current.webhooks_by_path.get(path):
            self._refusals.note(refused.id, refusal.status, refusal.detail)
        await request.skip_body()
        return await asgi.refuse(send, refusal)

    async def _admit(self, path: str, request: Incoming) -> tuple[Catalog, AppliedWebhook]:
        catalog = self._catalog.current
        try:
            return catalog, self._find(catalog, path, request)
        except Refuse:
            pass
        # Another gateway may have just added the address or changed its token.
        try:
            catalog = await asyncio.wait_for(self._catalog.catch_up(), TIMEOUT)
        except (TimeoutError, Unavailable):
            if path not in catalog.webhooks_by_path:
                raise Unavailable("the broker does not answer") from None
        return catalog, self._find(catalog, path, request)

    def _find(self, catalog: Catalog, path: str, request: Incoming) -> AppliedWebhook:
        webhook = catalog.webhooks_by_path.get(path)
        if webhook is None:
            raise Refuse(404, "there is no webhook at this address")
        if request.only_looks or self._intake.admits(catalog, webhook.definition.token, request):
            return webhook
        if request.tokens:
            raise Refuse(401, "the token is wrong")
        raise Refuse(401, "the token is missing; send it as ?t= or as Authorization: Bearer")

    async def _store(self, catalog: Catalog, webhook: AppliedWebhook, request: Incoming) -> str:
        headers, query = request.storable(self._intake.known_secrets(catalog))
        body = self._intake.new_body(units.size(webhook.definition.max_body))
        try:
            await request.read(body)
            if body.unpacked:
                headers = [h for h in headers if h[0] not in ("content-encoding", "content-length")]
            # A slow upload can outlast its webhook, and would then wait for ever.
            catalog = self._catalog.current
            if webhook.id not in catalog.webhooks_by_id:
                raise Refuse(404, "there is no webhook at this address")
            trigger_id = new_id()
            event = TriggerReceived(
                trigger_id=trigger_id,
                kind="webhook",
                received_at=datetime.now(UTC),
                revision=catalog.revision,
                webhook=webhook.name,
                method=request.method,
                headers=headers,
                query=query,
                size=body.size,
                body=body.inline,
                object=trigger_id if body.file else None,
            )
            await self._intake.store(subjects.webhook_queue(webhook.id), event, body)
        finally:
            body.close()
        return trigger_id
