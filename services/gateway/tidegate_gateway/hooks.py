"""`/hooks/<path>`: checks a delivery, stores it, and only then says yes."""

import contextlib

from msgspec.structs import replace

from tidegate import subjects
from tidegate.catalog import Catalog
from tidegate.events import AppliedWebhook
from tidegate.live_catalog import LiveCatalog
from tidegate.log import Unavailable
from tidegate_gateway import asgi
from tidegate_gateway.incoming import Incoming
from tidegate_gateway.intake import Intake
from tidegate_gateway.problems import Refuse
from tidegate_gateway.refusals import Refusals

PREFIX = "/hooks/"
_UNKNOWN = "there is no webhook at this address"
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
            catalog, webhook = await self._intake.find(lambda c: self._find(c, path, request))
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

    def _find(self, catalog: Catalog, path: str, request: Incoming) -> AppliedWebhook:
        webhook = catalog.webhooks_by_path.get(path)
        if webhook is None:
            raise Refuse(404, _UNKNOWN)
        if not request.only_looks:
            self._intake.check_token(catalog, webhook.definition.token, request)
        return webhook

    async def _store(self, catalog: Catalog, webhook: AppliedWebhook, request: Incoming) -> str:
        max_body = webhook.definition.max_body
        event, body = await self._intake.receive(catalog, request, max_body, "webhook")
        with contextlib.closing(body):
            # A slow upload can outlast its webhook, and would then wait for ever.
            if webhook.id not in self._catalog.current.webhooks_by_id:
                raise Refuse(404, _UNKNOWN)
            event = replace(event, webhook=webhook.name)
            await self._intake.store(subjects.webhook_queue(webhook.id), event, body)
        return event.trigger_id
