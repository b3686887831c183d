"""Takes deliveries by NATS request at `tidegate.in.<name>`, guarded only by the broker."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec.structs import replace
from multidict import CIMultiDict

from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedWebhook
from tidegate.service.life_cycle import Service
from tidegate.store.requester import Message
from tidegate_gateway.http.incoming import Incoming
from tidegate_gateway.http.problems import HttpError, unexpected
from tidegate_gateway.ingress.hooks import REFUSALS, Hooks
from tidegate_gateway.ingress.intake import Intake
from tidegate_gateway.ingress.topic_events import TopicEvents

_NOT_THE_SENDERS = (b"nats-", b"content-length")


class BrokerRequests:
    def __init__(self, service: Service, intake: Intake, hooks: Hooks, topics: TopicEvents) -> None:
        self._topics = topics
        self._service = service
        self._intake = intake
        self._hooks = hooks
        service.on_request(f"{subjects.IN}.*", Message, self._answer, queue="gateways")

    async def _answer(self, request: Message) -> AsyncIterator[bytes]:
        name = request.subject.rpartition(".")[2]

        def find(catalog: Catalog) -> AppliedWebhook:
            if (webhook := catalog.webhooks.get(name)) is None:
                raise HttpError(404, "there is no webhook or topic of this name")
            definition = replace(webhook.definition, verify=None, reply="accepted")
            return replace(webhook, definition=definition)

        try:
            catalog, webhook = await self._intake.find(find)
            if webhook.is_topic:
                key = CIMultiDict(request.headers or {}).get("Idempotency-Key")
                receipt = msgspec.json.encode(await self._topics.add(name, request.data, key))
            else:
                receipt = (await self._hooks.take(catalog, webhook, _as_incoming(request))).body
        except REFUSALS as error:
            known = self._service.catalog.current.webhooks.get(name)
            receipt = self._hooks.refused(known, error).body
        except Exception as error:
            # As over HTTP, one request's failure must not end the gateway.
            receipt = unexpected(error).body
        yield receipt


def _as_incoming(request: Message) -> Incoming:
    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": request.data}

    sent = request.headers or {}
    given = ((name.lower().encode(), value.encode()) for name, value in sent.items())
    headers = [header for header in given if not header[0].startswith(_NOT_THE_SENDERS)]
    return Incoming({"method": "POST", "headers": headers, "query_string": b""}, receive)
