"""Says what the catalog means for one lane."""

from tidegate.basics import ranges, times
from tidegate.basics.ranges import Range
from tidegate.model import keys, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow, Failure, TriggerEvent
from tidegate.model.subjects import Lane
from tidegate.project.definitions import DELIVERIES, Flow, OnError, Retry
from tidegate_runner.engine.moments import Moment

_ALARM_RETRY = Retry(for_="1h")


class Terms:
    def __init__(self, catalog: Catalog, lane: Lane) -> None:
        present = catalog.flow_of(lane)
        self.catalog = catalog
        # A removed flow has no queues, but its lane may still have runs to finish.
        self.flow = flow = present or AppliedFlow(lane.flow_id, lane.flow, Flow([]))
        self.definition = flow.definition
        self.queues = catalog.queues(flow, lane) if present else []
        webhook = catalog.webhook_of(flow)
        # This is the queue by which the flow's webhook feeds the lane.
        self.fed = self.queues[0] if webhook else None
        # These are the kind of its deliveries, and the name of their webhook or topic.
        self.fed_by = ("topic" if flow.definition.topic else "webhook", flow.definition.source)
        self.own = self.queues[1:] if webhook else self.queues
        self.keyed = bool(webhook and webhook.definition.key)
        # The cycles of such a flow share a worker.
        self.shared = flow.definition.concurrency is not None
        self.lanes = lanes = webhook.definition.lanes if webhook else 1
        self.limit = keys.share(flow.definition.concurrency or 1, lanes, lane.number)
        self.most_retrying = keys.share(keys.MAX_RETRYING, lanes, lane.number)
        self.switch = catalog.switch(flow)
        self.plan = catalog.general.plan_for(flow.definition)
        self.max_runtime = catalog.general.max_runtime(flow.definition)
        discards = [catalog.dropped.get(queue) for queue in self.queues]
        self.requests = catalog.retries.get(flow.id)
        # A run starts no further cycle once one of these has changed.
        code = catalog.code_revision_of(flow.id)
        self.binding = (flow, webhook, self.switch, code, discards)

    def left(self, queue: str) -> list[Range]:
        """Returns the ranges of a queue that are for this flow and have not been discarded."""
        owner, catalog = subjects.queue_owner(queue), self.catalog
        if owner not in catalog.webhooks_by_id and owner not in catalog.flows_by_id:
            return []
        after = self.flow.places.get(queue, 0)
        return ranges.past(catalog.kept(queue, self.flow.id), after) if self.queues else []

    def waits(self, failure: Failure, now: Moment) -> bool:
        """Tells whether the failure still keeps its key from running."""
        if self.catalog.is_released(self.flow, failure):
            return False
        if failure.since and times.is_from_wrong_clock(failure.since, now.time):
            return False
        return failure.held or bool(failure.retry_at and failure.retry_at > now.time)

    def retry(self, trigger: TriggerEvent) -> Retry | None:
        return self.definition.retry or (_ALARM_RETRY if trigger.kind == "alarm" else None)

    def on_error(self, trigger: TriggerEvent) -> OnError | None:
        """Says what becomes of a trigger that has failed for good. With None, it just ends."""
        if trigger.kind in DELIVERIES:
            return self.catalog.on_error(self.flow)
        parks = trigger.kind == "flow" and self.definition.on_error == "park"
        # An alarm is parked, because no one would hear that it was lost.
        return "park" if parks or trigger.kind == "alarm" else None

    def outdated(self, tick: TriggerEvent) -> str | None:
        """Gives the reason why a tick should not run after all, if there is one."""
        if tick.kind != "schedule" or tick.due_at is None or tick.woken_at:
            return None
        switch = self.switch
        # The revisions are compared too, since a wrong clock may have timed the activation.
        if switch.on_since and tick.due_at < switch.on_since and tick.revision < switch.activation:
            return "the flow was inactive"
        if self.definition.schedule is None or tick.webhook != self.definition.source:
            return "the flow's schedule or webhook has changed"
        return None
