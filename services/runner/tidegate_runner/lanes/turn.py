"""Describes a lane's turn: its oldest waiting trigger, and what the definitions make of it."""

import random
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Literal

import msgspec
from msgspec.structs import replace

from tidegate.basics import times
from tidegate.basics.ids import new_id
from tidegate.basics.ranges import Range
from tidegate.basics.statuses import Status
from tidegate.model import outcomes, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow, LaneState, RunStarted, TriggersSkipped
from tidegate.model.subjects import Lane
from tidegate.project.definitions import Plan
from tidegate.steps.values import Value
from tidegate.store.lanes import Head
from tidegate_runner.lanes import decisions
from tidegate_runner.lanes.decisions import MAX_CYCLES, Rules, Waiting
from tidegate_runner.protocol import Job


@dataclass(frozen=True)
class Turn:
    catalog: Catalog
    flow: AppliedFlow
    lane: Lane
    head: Head
    queue: str
    first: Waiting

    @property
    def drains(self) -> bool:
        """Tells whether this is a tick on which the flow takes from its webhook's queue."""
        return self.first.trigger.kind == "schedule" and self.first.trigger.webhook is not None

    @property
    def source(self) -> str:
        """The cycles' triggers come from this queue, which for a draining tick is the webhook's."""
        return self.catalog.queues(self.flow, self.lane)[0] if self.drains else self.queue

    @cached_property
    def left(self) -> list[Range]:
        return self.catalog.waiting(self.flow, self.head.state, self.source)

    @property
    def max_cycles(self) -> int:
        if self.drains:
            return self.flow.definition.max_cycles - self.head.state.tick_cycles
        return MAX_CYCLES if subjects.queue_kind(self.queue) == "webhook" else 1

    def retry_at(self, first: Waiting, now: datetime) -> datetime | None:
        """Activating the flow ends the wait, so that a fix is tried at once."""
        failure = decisions.failure_of(self.head.state, self.source, first.seq)
        if failure.since and times.is_from_wrong_clock(failure.since, now):
            return None
        reactivated = failure.activation < self.catalog.switch(self.flow).activation
        return None if reactivated else failure.retry_at

    @property
    def plan(self) -> Plan | None:
        """The run counts against this plan, unless an earlier run was counted for its trigger."""
        prepaid = self.head.state.prepaid == self.first.seq
        return None if prepaid else self.catalog.general.plan_for(self.flow.definition)

    @property
    def outdated(self) -> str | None:
        """Gives the reason why a tick should not run after all, if there is one."""
        tick = self.first.trigger
        if tick.kind != "schedule" or tick.due_at is None:
            return None
        switch = self.catalog.switch(self.flow)
        # The revisions are compared too, since a wrong clock may have timed the activation.
        if switch.on_since and tick.due_at < switch.on_since and tick.revision < switch.activation:
            return "the flow was inactive"
        if self.flow.definition.schedule is None or tick.webhook != self.flow.definition.webhook:
            return "the flow's schedule or webhook has changed"
        return None

    @property
    def _state(self) -> LaneState:
        state = replace(self.head.state, revision=self.catalog.revision)
        if state.stop and not self.catalog.stop(self.flow, state):
            state = replace(state, stop=None, failed_runs=0)
        return replace(state, prepaid=None) if state.prepaid == self.first.seq else state

    def skipped(self, reason: str | None, now: datetime) -> TriggersSkipped:
        """Skips the first trigger. A tick with nothing to take has no reason and gets no status."""
        ran = self.drains and self.head.state.tick_cycles
        state = decisions.past(self._state, self.queue, self.first.seq)
        event = self._skip(self.first, self.queue, state)
        if ran or reason is None:
            return event
        outcome = outcomes.of(*self.first, Status.SKIPPED, now, now, reason=reason)
        return replace(event, triggers=[outcome])

    def passed_over(self, replay: Waiting) -> TriggersSkipped:
        """Moves the place past a replay for another flow, and keeps the rest of the state."""
        places = self.head.state.places | {self.source: replay.seq}
        return self._skip(replay, self.source, replace(self.head.state, places=places))

    def _skip(self, waiting: Waiting, queue: str, state: LaneState) -> TriggersSkipped:
        return TriggersSkipped(
            flow=self.lane.flow,
            flow_id=self.lane.flow_id,
            lane_number=self.lane.number,
            kind=waiting.trigger.kind,
            queue=queue,
            state=state,
            triggers=[],
        )

    def started(self, runner: str, first: Waiting, now: datetime) -> RunStarted:
        on_tick = first is not self.first and self.drains
        return RunStarted(
            run_id=new_id(),
            flow=self.lane.flow,
            flow_id=self.lane.flow_id,
            lane_number=self.lane.number,
            runner=runner,
            kind=first.trigger.kind,
            webhook=first.trigger.webhook,
            queue=self.source if on_tick else self.queue,
            started_at=now,
            state=self._state,
            tick=self.first.seq if on_tick else None,
            current=first.seq,
            steps=[step.label[:100] for step in self.flow.definition.steps],
        )

    def job(self, started: RunStarted, waiting: list[Waiting], values: dict[str, Value]) -> Job:
        trigger = self.first.trigger
        stored = self.catalog.last_runtime(self.flow, self.head.state)
        failure = decisions.failure_of(self.head.state, started.queue, waiting[0].seq)
        return Job(
            run_id=started.run_id,
            name=self.flow.name,
            definition=msgspec.json.encode(self.flow.definition),
            values=values,
            actual_runtime=trigger.actual_runtime or started.started_at,
            last_runtime=trigger.last_runtime if trigger.kind == "backfill" else stored,
            max_runtime=self.catalog.general.max_runtime(self.flow.definition),
            start_by=0,
            attempt=failure.attempts + 1,
            triggers=[w.trigger for w in waiting],
        )

    def rules(self, job: Job) -> Rules:
        definition = self.flow.definition
        on_error: Literal["stop", "park", "end"] = "end"
        if self.drains or self.first.trigger.kind == "webhook":
            on_error = "park" if self.catalog.parks(self.flow) else "stop"
        return Rules(
            activation=self.catalog.switch(self.flow).activation,
            on_error=on_error,
            retry=definition.retry,
            alarms=definition.on_failure is not None,
            chance=random.random(),
            max_errors=self.flow.definition.max_errors if self.drains else 1,
            last_runtime=job.actual_runtime if self.first.trigger.sets_last_runtime else None,
        )
