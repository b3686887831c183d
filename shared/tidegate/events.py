"""Every event in the log. `cloudevents` wraps them for storage."""

from datetime import datetime
from typing import Literal

from tidegate.definitions import Flow, Record, Variable, Webhook
from tidegate.statuses import Status
from tidegate.subjects import Lane

# For each queue's subject, the sequence of the last trigger that is dealt with.
Places = dict[str, int]
Kind = Literal["webhook", "url", "manual", "flow"]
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

    def url(self, base_url: str) -> str:
        return f"{base_url}/hooks/{self.path}"


class AppliedFlow(Record, frozen=True):
    id: str
    name: str
    definition: Flow
    # Where it started when it was attached to its webhook.
    places: Places = {}
    url_id: str | None = None

    def url(self, base_url: str) -> str | None:
        trigger = self.definition.url_trigger
        on = trigger and trigger.mode != "off"
        return f"{base_url}/api/flow/v1?id={self.url_id}" if on else None


class Discard(Record, frozen=True):
    """Triggers that waited for a flow, or for any flow, when a change dropped them."""

    queue: str
    after: int
    until: int | None = None
    flow: str | None = None
    flow_id: str | None = None


class DefinitionsChanged(Event, frozen=True):
    """One apply or one edit through the API. Null removes."""

    by: Literal["file", "api"]
    timezone: str | None = None
    variables: dict[str, Variable | None] = {}
    webhooks: dict[str, AppliedWebhook | None] = {}
    flows: dict[str, AppliedFlow | None] = {}
    # Digests of what the file now says, by key, for the next apply to compare with.
    filed: dict[str, str | None] = {}
    discards: list[Discard] = []
    # A large change stands in this object instead.
    object: str | None = None


class FlowActivated(Event, frozen=True):
    flow: str
    flow_id: str


class FlowDeactivated(Event, frozen=True):
    flow: str
    flow_id: str
    reason: str
    run_id: str | None = None
    trigger_id: str | None = None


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
    sets_last_runtime: bool = False
    # Of a start by another flow: the variables that hold what that flow's caller sent.
    from_caller: list[str] = []

    @property
    def content_type(self) -> str:
        return next((value for name, value in self.headers if name == "content-type"), "")


class TriggerReceived(TriggerEvent, frozen=True):
    pass


class RunDue(TriggerEvent, frozen=True):
    """A delayed trigger whose time has come, whole, so that its queue needs nothing else."""


class DelayEnded(Event, frozen=True):
    """Stored in one batch with RunDue. Its guard lets only one scheduler release a trigger."""

    trigger_id: str


# The run stream


class Stop(Record, frozen=True):
    """Holds a lane back until its flow is activated again."""

    activation: int
    run_id: str
    trigger_id: str
    error: str


class LaneState(Record, frozen=True):
    """All that the next run needs. Every run event carries it, so loading a lane is one read."""

    places: Places = {}
    # Failed attempts of the trigger at the head of each queue.
    attempts: dict[str, int] = {}
    stop: Stop | None = None
    last_runtime: datetime | None = None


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


class RunEvent(Event, frozen=True, kw_only=True):
    run_id: str
    flow: str
    flow_id: str
    lane_number: int = 0
    runner: str
    kind: str
    queue: str
    started_at: datetime
    state: LaneState

    @property
    def lane(self) -> Lane:
        return Lane(self.flow, self.flow_id, self.lane_number)


class RunStarted(RunEvent, frozen=True, kw_only=True):
    # The sequence of the trigger whose cycle is in progress.
    current: int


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
