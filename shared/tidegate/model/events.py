"""Every event in the log. `cloudevents` wraps them for storage."""

from datetime import datetime
from typing import Literal

from tidegate.basics.ranges import END, Range
from tidegate.basics.statuses import Status
from tidegate.model.subjects import Lane
from tidegate.project.definitions import Flow, General, Kind, Project, Record, Variable, Webhook

# For each queue's subject, the sequence of the last trigger that is dealt with.
Places = dict[str, int]
Level = Literal["INFO", "WARNING", "ERROR"]


class Event(Record, frozen=True):
    """Its class name is its CloudEvents type."""


# The definitions stream


class AppliedWebhook(Record, frozen=True):
    id: str
    name: str
    path: str
    definition: Webhook
    # Where the next flow starts, while none is attached.
    places: Places = {}
    unattached_at: datetime | None = None
    # The most that it has ever had: a gateway may store into a lane just after it was removed.
    lanes: int = 1

    def url(self, base_url: str) -> str:
        return f"{base_url}/hooks/{self.path}"


class AppliedFlow(Record, frozen=True):
    id: str
    name: str
    definition: Flow
    # Where it started when it was attached to its webhook.
    places: Places = {}
    url_id: str | None = None
    # Where its interval counts from, and from when its present schedule's ticks count.
    anchor: datetime | None = None
    scheduled_at: datetime | None = None

    def url(self, base_url: str) -> str | None:
        trigger = self.definition.url_trigger
        on = trigger and trigger.mode != "off"
        return f"{base_url}/api/flow/v1?id={self.url_id}" if on else None


class Discard(Record, frozen=True):
    """The triggers with `after < seq <= until` are dropped, for one flow or for all."""

    queue: str
    after: int
    until: int | None = None
    flow: str | None = None
    flow_id: str | None = None

    @property
    def range(self) -> Range:
        return (self.after, self.until or END)


class DefinitionsChanged(Event, frozen=True):
    """One apply or one edit through the API. Null removes."""

    by: Literal["file", "api"]
    general: General | None = None
    variables: dict[str, Variable | None] = {}
    webhooks: dict[str, AppliedWebhook | None] = {}
    flows: dict[str, AppliedFlow | None] = {}
    # Digests of what the file now says, for each key that changed in it.
    filed: dict[str, str | None] = {}
    # What it says for those of them in which an edit through the API stays in force.
    file: Project | None = None
    # By name, for the flows that it removes. Their history may be purged before they return.
    last_runtimes: dict[str, datetime] = {}
    discards: list[Discard] = []
    # A large change stands in this object instead.
    object: str | None = None


class FlowActivated(Event, frozen=True):
    flow: str
    flow_id: str
    activated_at: datetime


class FlowDeactivated(Event, frozen=True):
    flow: str
    flow_id: str
    reason: str
    deactivated_at: datetime
    run_id: str | None = None
    trigger_id: str | None = None


class WebhookDeactivated(Event, frozen=True):
    webhook: str
    webhook_id: str
    reason: str
    deactivated_at: datetime


class WebhookDeleted(Event, frozen=True):
    webhook: str
    webhook_id: str


class TriggersDiscarded(Event, frozen=True):
    discards: list[Discard]


class DiscardsForgotten(Event, frozen=True):
    """For each one's queue and flow, the discards that end by its `until` are history now."""

    discards: list[Discard]


# The trigger stream


class TriggerEvent(Event, frozen=True):
    trigger_id: str
    kind: Kind
    received_at: datetime
    # The definitions that the gateway knew. No runner uses older ones for this trigger.
    revision: int
    webhook: str | None = None
    flow: str | None = None
    method: str = "POST"
    headers: list[tuple[str, str]] = []
    query: str = ""
    size: int = 0
    body: bytes = b""
    # A large body stands in this object instead.
    object: str | None = None
    due_at: datetime | None = None
    actual_runtime: datetime | None = None
    last_runtime: datetime | None = None
    sets_last_runtime: bool = False
    # Of a start by another flow: the variables that hold what that flow's caller sent.
    from_caller: list[str] = []
    # A hash of its order key, which chooses the lane.
    key: int = 0
    # The gateway whose caller waits for the flow's reply.
    reply_to: str | None = None
    replay_of: str | None = None
    # Of a replay for some of a webhook's flows: their ids. The other flows pass over it.
    only_for: list[str] = []
    # The span in which the gateway received it, if traces are on.
    traceparent: str | None = None

    def is_for(self, flow_id: str) -> bool:
        return not self.only_for or flow_id in self.only_for

    def as_received(self) -> "TriggerReceived":
        return TriggerReceived(
            **{name: getattr(self, name) for name in TriggerEvent.__struct_fields__}
        )

    @property
    def content_type(self) -> str:
        for name, value in self.headers:
            if name == "content-type":
                return value
        return ""


class TriggerReceived(TriggerEvent, frozen=True):
    pass


class RunDue(TriggerEvent, frozen=True):
    """A tick, or a delayed trigger whose time has come, whole.

    A tick that names a webhook only lets its flow take triggers from that webhook's queue.
    """

    # How many instants it stands for, after downtime.
    ticks: int = 1
    # No instant up to here is still to come, if that is later than `due_at`.
    through: datetime | None = None


class TickSkipped(Event, frozen=True):
    trigger_id: str
    flow: str
    due_at: datetime
    reason: str
    ticks: int = 1
    through: datetime | None = None
    # The sequence of the last RunDue before it.
    last_due: int = 0


class DelayEnded(Event, frozen=True):
    """Stored in one batch with RunDue. Its guard lets only one scheduler release a trigger."""

    trigger_id: str


class SequenceFilled(Event, frozen=True):
    """Takes the sequence of an event that the broker has lost, so that no new event gets it."""

    seq: int


# The run stream


class Stop(Record, frozen=True):
    """Holds a lane back until its flow is activated again."""

    activation: int
    run_id: str
    trigger_id: str
    error: str


class Failure(Record, frozen=True):
    """How the trigger at the head of a queue has fared."""

    seq: int
    attempts: int
    # These three hold while it waits for a retry.
    retry_at: datetime | None = None
    retries: int = 0
    since: datetime | None = None
    activation: int = 0


class Alarm(Record, frozen=True):
    """A start of the `on_failure` flow that has yet to be stored."""

    run_id: str
    trigger_id: str
    error: str
    deactivated: bool


class LaneState(Record, frozen=True):
    """All that the next run needs. Every run event carries it, so loading a lane is one read."""

    places: Places = {}
    failures: dict[str, Failure] = {}
    alarms: list[Alarm] = []
    stop: Stop | None = None
    last_runtime: datetime | None = None
    failed_runs: int = 0
    # How many cycles the tick at the head has had, if its run was cut short.
    tick_cycles: int = 0
    # The trigger whose run Tidegate cut off. Running it again costs no second run of the plan.
    prepaid: int | None = None
    # No further cycle starts under older definitions, so none that they have discarded.
    revision: int = 0


class Outcome(Record, frozen=True):
    """What one cycle made of its trigger. QUEUED with an error: it went back into the queue."""

    id: str
    status: Status
    seq: int
    received_at: datetime
    size: int
    started_at: datetime
    finished_at: datetime
    attempt: int = 1
    error: str | None = None
    # Why it was not run.
    reason: str | None = None
    retry_at: datetime | None = None
    parked: bool = False
    content_type: str = ""
    due_at: datetime | None = None
    ticks: int | None = None
    replay_of: str | None = None
    # How many milliseconds each step took, as far as the cycle got.
    steps: list[float] = []


class LaneEvent(Event, frozen=True, kw_only=True):
    flow: str
    flow_id: str
    lane_number: int = 0
    kind: str = ""
    queue: str = ""
    webhook: str | None = None
    state: LaneState

    @property
    def lane(self) -> Lane:
        return Lane(self.flow, self.flow_id, self.lane_number)


class LaneRestated(LaneEvent, frozen=True, kw_only=True):
    """Only the lane's state: after an alarm is raised, or so that older events can be purged."""


class TriggersSkipped(LaneEvent, frozen=True, kw_only=True):
    """Moves a flow's place without a run."""

    triggers: list[Outcome]


class RunEvent(LaneEvent, frozen=True, kw_only=True):
    run_id: str
    runner: str
    started_at: datetime
    # The sequence of the tick on which a scheduled flow takes from its webhook.
    tick: int | None = None


class RunStarted(RunEvent, frozen=True, kw_only=True):
    # The sequence of the trigger whose cycle is in progress.
    current: int
    steps: list[str] = []


class RunProgressed(RunEvent, frozen=True, kw_only=True):
    # The sequence of RunStarted, from where another runner can read the run back.
    opened: int
    triggers: list[Outcome]
    current: int | None = None


class RunFinished(RunEvent, frozen=True, kw_only=True):
    status: Status
    finished_at: datetime
    triggers: list[Outcome]
    # How many of `triggers` RunProgressed has reported already.
    reported: int = 0
    reason: str | None = None


class RunCounted(Event, frozen=True):
    """Stored in one batch with RunStarted. `runs` is the month's total so far."""

    month: str
    runs: int
    run_id: str


class TriggerParked(Event, frozen=True):
    """Stored in one batch with RunFinished. It holds the trigger, which so outlasts retention."""

    flow: str
    flow_id: str
    queue: str
    outcome: Outcome
    trigger: TriggerReceived
    # Stored again, so that older events can be purged.
    restated: bool = False


class ParkingEnded(Event, frozen=True):
    """The trigger was replayed or discarded, or its flow removed, as `outcome` says."""

    flow: str
    flow_id: str
    queue: str
    webhook: str | None
    outcome: Outcome


class TriggersWrittenOff(Event, frozen=True):
    """Keeps the status of triggers that never had an outcome, before it could be lost."""

    queue: str
    kind: str
    webhook: str | None
    triggers: list[Outcome]
    # The flow for which they were discarded, once the catalog is about to forget that.
    flow: str | None = None
    flow_id: str | None = None


class PayloadsExpired(Event, frozen=True):
    """In each of these queues, the triggers up to that sequence are purged."""

    queues: Places


class HistoryExpired(Event, frozen=True):
    """The run stream is purged up to this sequence."""

    until: int


class LostTrigger(Record, frozen=True):
    id: str
    received_at: datetime
    webhook: str | None = None


class LogDamaged(Event, frozen=True):
    """The broker has lost events that it had acknowledged. `triggers` had yet to run."""

    stream: str
    count: int
    noticed_at: datetime
    triggers: list[LostTrigger] = []


class Line(Record, frozen=True):
    time: datetime
    level: Level
    message: str
    seq: int
    step: int | None = None


class OutputLogged(Event, frozen=True):
    """Has its own subject, so that reading run events does not mean reading what steps print."""

    run_id: str
    flow: str
    # The number of the first line within its run, which makes a repeated append harmless.
    first: int
    lines: list[Line]


class CancelRequested(Event, frozen=True):
    run_id: str
    # Only while this trigger's cycle is the one in progress.
    trigger_id: str | None = None
