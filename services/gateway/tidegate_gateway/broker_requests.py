"""`tidegate.in.<webhook>`: a delivery by NATS request. The broker's permissions are its guard."""

from typing import Any

from msgspec.structs import replace
from nats.aio.msg import Msg

from tidegate import subjects
from tidegate.catalog import Catalog
from tidegate.events import AppliedWebhook
from tidegate.service import Service
from tidegate_gateway.hooks import REFUSALS, Hooks
from tidegate_gateway.incoming import Incoming
from tidegate_gateway.intake import Intake
from tidegate_gateway.problems import Refuse, unexpected

_NOT_THE_SENDERS = (b"nats-", b"content-length")


class BrokerRequests:
    def __init__(self, service: Service, intake: Intake, hooks: Hooks) -> None:
        self._service = service
        self._intake = intake
        self._hooks = hooks
        service.subscribe(f"{subjects.IN}.*", self._receive, queue="gateways")

    def _receive(self, request: Msg) -> None:
        self._service.spawn(self._answer(request))

    async def _answer(self, request: Msg) -> None:
        name = request.subject.rpartition(".")[2]

        def find(catalog: Catalog) -> AppliedWebhook:
            if (webhook := catalog.webhooks.get(name)) is None:
                raise Refuse(404, "there is no webhook of this name")
            return replace(
                webhook, definition=replace(webhook.definition, verify=None, reply="accepted")
            )

        try:
            catalog, webhook = await self._intake.find(find)
            answer = (await self._hooks.take(catalog, webhook, _as_incoming(request))).body
        except REFUSALS as error:
            answer = self._hooks.refused(
                self._service.catalog.current.webhooks.get(name), error
            ).body
        except Exception as error:
            # As over HTTP, one request's failure must not end the gateway.
            answer = unexpected(error).body
        if request.reply:
            await self._service.log.signal(request.reply, answer)


def _as_incoming(request: Msg) -> Incoming:
    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": request.data}

    given = (
        (name.lower().encode(), value.encode()) for name, value in (request.headers or {}).items()
    )
    headers = [header for header in given if not header[0].startswith(_NOT_THE_SENDERS)]
    return Incoming({"method": "POST", "headers": headers, "query_string": b""}, receive)
