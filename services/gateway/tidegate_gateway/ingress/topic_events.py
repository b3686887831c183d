"""Adds the events that other services send to a topic, over HTTP or NATS."""

import msgspec

from tidegate.basics.errors import suggest
from tidegate.basics.ids import new_id
from tidegate.model.events import Emitted
from tidegate.replies import Added
from tidegate.service.life_cycle import Service
from tidegate.store import signals, topics
from tidegate.store.errors import RepeatInBatch
from tidegate.store.group_commit import GroupCommit
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress import intake_metrics


class TopicEvents:
    def __init__(self, service: Service) -> None:
        self._log = service.log
        self._catalog = service.catalog
        # A repeated id costs its group several batches, which must not delay deliveries.
        self._commit = GroupCommit(service.log)

    async def add(self, name: str, body: bytes, key: str | None) -> Added:
        log, catalog = self._log, self._catalog.current
        if (
            name not in catalog.topics
            and name not in (catalog := await self._catalog.catch_up()).topics
        ):
            raise HttpError(404, f'there is no topic "{name[:70]}"{suggest(name, catalog.topics)}')
        if len(body) > (largest := topics.largest(log)):
            raise HttpError(413, f"an event has at most {largest:,} bytes")
        try:
            # A line break would end a server-sent event early. Numbers keep their digits.
            data = msgspec.json.format(body.decode("utf-8-sig").encode(), indent=-1)
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"an event must be JSON in UTF-8: {error}") from None
        event = Emitted(name, new_id(), msgspec.Raw(data), key)
        queued, copy = await topics.messages(log, catalog, catalog.topics[name], event)
        try:
            await self._commit.store(*queued, copy)
        except RepeatInBatch:
            return Added(None)
        intake_metrics.accepted("topic", name).inc()
        await signals.wake(log, queued.subject)
        return Added(event.trigger_id)
