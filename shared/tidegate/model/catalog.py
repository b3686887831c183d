"""Defines the catalog, which holds all definitions and knows which flows are active."""

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from msgspec.structs import asdict
from propcache import cached_property

from tidegate.basics import ranges, times
from tidegate.basics.ranges import Range
from tidegate.model import events, stop_reasons, subjects
from tidegate.model.events import AppliedFlow, AppliedWebhook, Discard, Failure, LaneState, Stop
from tidegate.model.rotations import Rotations
from tidegate.model.subjects import Lane
from tidegate.project.definitions import General, OnError, Project, Topic, Variable
from tidegate.project.schedules.timetable import Timetable


class Switch(NamedTuple):
    """Says whether a flow is on. `activation` is the revision of its last activation."""

    activation: int = 0
    off_because: str | None = None
    # This is when the flow last went from off to on. Ticks from before are not caught up.
    on_since: datetime | None = None
    off_since: datetime | None = None


class Dropper(NamedTuple):
    """Names the flow for which triggers were discarded. None stands for every flow."""

    flow: str | None = None
    flow_id: str | None = None


@dataclass(frozen=True)
class Catalog:
    revision: int = 0
    # This is the revision of the last apply, which loads every flow's Python code afresh.
    code_revision: int = 0
    # A flow whose code was loaded again since then has the revision of that here, by its id.
    reloads: Mapping[str, int] = field(default_factory=dict)
    general: General = field(default_factory=General)
    variables: Mapping[str, Variable] = field(default_factory=dict)
    webhooks: Mapping[str, AppliedWebhook] = field(default_factory=dict)
    flows: Mapping[str, AppliedFlow] = field(default_factory=dict)
    switches: Mapping[str, Switch] = field(default_factory=dict)
    # This is what the project file said when it was last applied.
    file: Project = field(default_factory=Project)
    # The next three outlast a removal, so a webhook or flow that is put back works as before.
    # Generated paths and URL trigger ids are kept by keys such as `webhooks.orders`.
    generated: Mapping[str, str] = field(default_factory=dict)
    rotations: Rotations = field(default_factory=dict)
    last_runtimes: Mapping[str, datetime] = field(default_factory=dict)
    # A cycle that began before a topic was removed may still emit to it.
    removed_topics: Mapping[str, AppliedWebhook] = field(default_factory=dict)
    discards: tuple[Discard, ...] = ()
    # By flow id and trigger sequence, this has the revision of each recent request to retry.
    retries: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    # Each deactivated webhook has the event that closed it here, by the webhook's id.
    closed: Mapping[str, events.WebhookDeactivated] = field(default_factory=dict)

    @property
    def timezone(self) -> str:
        return self.general.timezone

    @property
    def project(self) -> Project:
        return Project(
            **asdict(self.general),
            variables=dict(self.variables),
            webhooks={name: webhook.definition for name, webhook in self.addressed.items()},
            topics={name: Topic.of(topic.definition) for name, topic in self.topics.items()},
            flows={name: flow.definition for name, flow in self.flows.items()},
        )

    @cached_property
    def dedupe_window(self) -> float:
        return self.project.dedupe_window

    @cached_property
    def topics(self) -> dict[str, AppliedWebhook]:
        return {name: one for name, one in self.webhooks.items() if one.is_topic}

    @cached_property
    def addressed(self) -> dict[str, AppliedWebhook]:
        """Holds the webhooks proper, without the topics."""
        return {name: one for name, one in self.webhooks.items() if not one.is_topic}

    @cached_property
    def webhooks_by_path(self) -> dict[str, AppliedWebhook]:
        return {webhook.path: webhook for webhook in self.addressed.values()}

    @cached_property
    def webhooks_by_id(self) -> dict[str, AppliedWebhook]:
        return {webhook.id: webhook for webhook in self.webhooks.values()}

    @cached_property
    def flows_by_id(self) -> dict[str, AppliedFlow]:
        return {flow.id: flow for flow in self.flows.values()}

    @cached_property
    def flows_by_url_id(self) -> dict[str, AppliedFlow]:
        return {flow.url_id: flow for flow in self.flows.values() if flow.url_id}

    @cached_property
    def secrets(self) -> frozenset[Variable]:
        tables = (self.variables, *(flow.definition.variables for flow in self.flows.values()))
        return frozenset(v for table in tables for v in table.values() if v.type == "secret")

    @cached_property
    def _attached(self) -> dict[str | None, list[AppliedFlow]]:
        attached: dict[str | None, list[AppliedFlow]] = {}
        for flow in self.flows.values():
            attached.setdefault(flow.definition.source, []).append(flow)
        return attached

    def attached(self, webhook: AppliedWebhook) -> list[AppliedFlow]:
        return self._attached.get(webhook.name, [])

    @cached_property
    def awaited(self) -> set[str]:
        """Holds the names of the webhooks that a pause waits for."""
        return {name for flow in self.flows.values() for name in flow.definition.awaited}

    @cached_property
    def retained(self) -> set[str]:
        return self.awaited | set(self.topics)

    def is_unattached(self, webhook: AppliedWebhook) -> bool:
        """Tells whether the webhook's deliveries wait for a flow to be attached."""
        return not (self.attached(webhook) or webhook.name in self.retained)

    def switch(self, flow: AppliedFlow) -> Switch:
        return self.switches.get(flow.id, Switch())

    def is_released(self, flow: AppliedFlow, failure: Failure) -> bool:
        """Tells whether an operator has asked since the failure that the trigger be tried now."""
        asked = self.retries.get(flow.id, {}).get(failure.seq, 0)
        return failure.activation < max(asked, self.switch(flow).activation)

    @cached_property
    def depths(self) -> dict[str, int]:
        """Says for each flow that a step waits for how many flows can wait above it."""
        parents: dict[str, set[str]] = {}
        for flow in self.flows.values():
            for step in flow.definition.steps:
                if step.flow and step.wait:
                    parents.setdefault(step.flow, set()).add(flow.name)
        depths: dict[str, int] = {}
        for name in graphlib.TopologicalSorter(parents).static_order():
            depths[name] = max((depths[parent] + 1 for parent in parents.get(name, ())), default=0)
        return depths

    def code_revision_of(self, flow_id: str | None) -> int:
        return self.reloads.get(flow_id or "", self.code_revision)

    def flow_of(self, lane: Lane) -> AppliedFlow | None:
        """Returns None once the lane's flow is removed, even if another has taken its name."""
        flow = self.flows.get(lane.flow)
        return flow if flow and flow.id == lane.flow_id else None

    def webhook_of(self, flow: AppliedFlow) -> AppliedWebhook | None:
        return self.webhooks.get(flow.definition.source or "")

    def lanes(self, flow: AppliedFlow) -> list[Lane]:
        webhook = self.webhook_of(flow)
        return [Lane(flow.name, flow.id, n) for n in range(webhook.lanes if webhook else 1)]

    def webhook_queues(self, webhook: AppliedWebhook) -> list[str]:
        return [subjects.webhook_queue(webhook.id, lane) for lane in range(webhook.lanes)]

    def queues(self, flow: AppliedFlow, lane: Lane) -> list[str]:
        """Returns the queues that feed one lane of a flow, with its webhook's queue first."""
        webhook = self.webhook_of(flow)
        fed = [subjects.webhook_queue(webhook.id, lane.number)] if webhook else []
        return fed if lane.number else fed + own_queues(flow)

    def queue_for(self, flow: AppliedFlow, trigger: events.TriggerEvent) -> str:
        """Returns the queue by which a trigger that was stored before gets to the flow again."""
        if (webhook := self.webhook_of(flow)) and webhook.name == trigger.webhook:
            return subjects.webhook_queue(webhook.id, trigger.key % webhook.definition.lanes)
        return (subjects.manual_queue if trigger.kind == "manual" else subjects.call_queue)(flow.id)

    def readers(self, queue: str) -> list[tuple[AppliedFlow, Lane]]:
        owner = subjects.queue_owner(queue)
        if webhook := self.webhooks_by_id.get(owner):
            number = subjects.queue_lane(queue)
            return [(flow, Lane(flow.name, flow.id, number)) for flow in self.attached(webhook)]
        flow = self.flows_by_id.get(owner)
        return [(flow, Lane(flow.name, flow.id))] if flow and queue in own_queues(flow) else []

    @cached_property
    def dropped(self) -> dict[str, dict[Dropper, list[Range]]]:
        """Holds the discards by queue. They are merged once, as there can be tens of thousands."""
        found: dict[str, dict[Dropper, list[Range]]] = {}
        for d in self.discards:
            found.setdefault(d.queue, {}).setdefault(Dropper(d.flow, d.flow_id), []).append(d.range)
        return {q: {who: ranges.merge(s) for who, s in by.items()} for q, by in found.items()}

    def discarded(self, queue: str) -> list[Range]:
        """Returns the ranges of a queue that were discarded for at least one flow."""
        return ranges.merge(chain(*self.dropped.get(queue, {}).values()))

    @cached_property
    def _kept(self) -> dict[tuple[str, str | None], list[Range]]:
        return {}

    def kept(self, queue: str, flow_id: str | None, after: int = 0) -> list[Range]:
        """Returns the ranges of a queue that were discarded neither for this flow nor for all."""
        if queue not in self.dropped:
            return [(after, ranges.END)]
        if (queue, flow_id) not in self._kept:
            mine = (s for who, s in self.dropped[queue].items() if who.flow_id in (None, flow_id))
            self._kept[queue, flow_id] = ranges.gaps(ranges.merge(chain(*mine)))
        return ranges.past(self._kept[queue, flow_id], after)

    def place(self, flow: AppliedFlow, state: LaneState, queue: str) -> int:
        return max(flow.places.get(queue, 0), state.places.get(queue, 0))

    def waiting(self, flow: AppliedFlow, state: LaneState, queue: str) -> list[Range]:
        """Returns the ranges past a flow's place. Up to `read`, some triggers may be final."""
        return self.kept(queue, flow.id, self.place(flow, state, queue))

    def read(self, flow: AppliedFlow, state: LaneState, queue: str) -> int:
        """Returns the sequence past which the flow has finished nothing."""
        return max(self.place(flow, state, queue), state.read.get(queue, 0))

    def unclaimed(self, webhook: AppliedWebhook, queue: str) -> list[Range]:
        """Returns the ranges of a webhook's queue that wait for a flow to be attached."""
        after = webhook.places.get(queue, 0)
        return self.kept(queue, None, after) if self.is_unattached(webhook) else []

    def on_error(self, flow: AppliedFlow) -> OnError:
        webhook, definition = self.webhook_of(flow), flow.definition
        if definition.on_error or not webhook:
            return definition.on_error or "stop"
        if webhook.definition.reply == "flow":
            # One bad request must not block the next sender.
            return "park"
        return "hold" if webhook.definition.key and not definition.schedule else "stop"

    @cached_property
    def _active_lanes(self) -> dict[str, list[Lane]]:
        return {}

    def active_lanes(self, queue: str) -> list[Lane]:
        """Returns the lanes that a new trigger in this queue gives work to."""
        if (lanes := self._active_lanes.get(queue)) is None:
            lanes = [
                lane
                for flow, lane in self.readers(queue)
                if starts_run(flow, queue)
                and (not self.switch(flow).off_because or ignores_switch(queue))
            ]
            # Each delayed trigger has a subject of its own, so empty answers are not kept.
            self._active_lanes.update({queue: lanes} if lanes else {})
        return lanes

    def timetable(self, flow: AppliedFlow) -> Timetable | None:
        schedule = flow.definition.schedule
        return Timetable(schedule, self.timezone, flow.anchor) if schedule and flow.anchor else None

    def ticks_count_from(self, flow: AppliedFlow) -> datetime | None:
        """Returns None while the flow has no schedule or is switched off."""
        switch = self.switch(flow)
        if flow.scheduled_at is None or switch.off_because:
            return None
        return max(flow.scheduled_at, switch.on_since or flow.scheduled_at)

    def last_runtime(self, flow: AppliedFlow, state: LaneState) -> datetime | None:
        initial = flow.definition.initial_last_runtime
        known = state.last_runtime or self.last_runtimes.get(flow.name)
        return known or (times.parse(initial, self.timezone) if initial else None)

    def stop(self, flow: AppliedFlow, state: LaneState) -> Stop | None:
        """Returns the failure that holds a lane back, unless the flow was activated since."""
        stop = state.stop
        return stop if stop and stop.activation >= self.switch(flow).activation else None

    def why_inactive(self, flow: AppliedFlow, *states: LaneState) -> str | None:
        """A lane's failure counts at once, before the queue service has recorded it."""
        stops = filter(None, (self.stop(flow, state) for state in states))
        return self.switch(flow).off_because or next(map(stop_reasons.of, stops), None)


def own_queues(flow: AppliedFlow) -> list[str]:
    manual, calls = subjects.manual_queue(flow.id), subjects.call_queue(flow.id)
    return [manual, calls, subjects.tick_queue(flow.id)]


def starts_run(flow: AppliedFlow, queue: str) -> bool:
    return not (flow.definition.schedule and subjects.queue_kind(queue) == "webhook")


def ignores_switch(queue: str) -> bool:
    return subjects.queue_kind(queue) == "manual"
