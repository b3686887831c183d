"""Makes the two messages of a topic's event: a trigger in its queue, and a copy for subscribers."""

import contextlib
import hashlib
import io

from tidegate.basics import wall_clock
from tidegate.basics.units import KIB, MIB
from tidegate.model import cloudevents, keys, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedWebhook, Emission, Emitted, TriggerReceived
from tidegate.project import labels
from tidegate.project.selectors import Request
from tidegate.store.log import Log, unique
from tidegate.store.objects import Objects
from tidegate.store.requester import Message

_HEADERS = [("content-type", "application/json")]


def largest(log: Log) -> int:
    """Returns the most bytes that an event's body may have. Subscribers get it in one message."""
    return min(MIB, log.max_payload - 16 * KIB)


async def messages(
    log: Log, catalog: Catalog, topic: AppliedWebhook, event: Emitted, cause: Emission | None = None
) -> list[Message]:
    """They must be stored in one batch. A large body is stored now, as an object."""
    body, definition, value = bytes(event.body), topic.definition, None
    request = Request(_HEADERS, "", io.BytesIO(body))
    with contextlib.suppress(ValueError):
        value = request.key(definition.key_selectors)
    key, tail = keys.hashed(value) if value else (0, "")
    trigger = TriggerReceived(
        *(event.trigger_id, "topic", wall_clock.now(), catalog.revision, topic.name),
        headers=_HEADERS,
        key=key,
        key_tail=tail,
        labels=labels.read(definition.labels, request),
        caused_by=cause.caused_by if cause else None,
        depth=cause.depth if cause else 0,
        traceparent=cause.traceparent if cause else None,
    )
    queued = log.encode(await Objects(log).attach(trigger, body))
    once = (
        unique(hashlib.sha256(f"{topic.id}:{event.id}".encode()).hexdigest()[:24])
        if event.id
        else None
    )
    queue = subjects.webhook_queue(topic.id, key % definition.lanes)
    return [
        Message(queue if topic.name in catalog.topics else subjects.REMOVED_TOPICS, queued, once),
        Message(subjects.topic(topic.name), cloudevents.for_subscribers(trigger, event.body)),
    ]
