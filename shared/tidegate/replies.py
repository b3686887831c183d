"""Defines the replies of the admin API, for the gateway that sends them and for its clients."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from tidegate.basics.statuses import Status
from tidegate.model.changes import Change
from tidegate.model.events import Level, Pause
from tidegate.project.definitions import Flow, Kind

T = TypeVar("T")


class Reply(Struct, rename="camel"):
    pass


class Page(Reply, Generic[T]):
    items: list[T]
    next: str | None


class Problem(Reply, omit_defaults=True):
    """The body of an error reply follows RFC 9457, "Problem Details for HTTP APIs"."""

    type: str
    title: str
    status: int
    detail: str
    errors: list[str] = []


class ApiError(Exception):
    """A call to the API failed. `status` is the HTTP status, or 0 without a usable reply."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_temporary(self) -> bool:
        """Tells whether the gateway or its broker was away, so that the call itself may be fine."""
        return self.status in (0, 503)


class LogLine(Reply):
    time: datetime
    level: Level
    message: str
    flow: str | None = None
    trigger_id: str | None = None
    step: int | None = None


class FlowStatus(Reply):
    name: str
    active: bool
    reason: str | None
    webhook: str | None
    topic: str | None
    # This is the address of the flow's URL trigger, without the token.
    url: str | None
    waiting: int
    # These count the keys that are held, and those whose first trigger is being retried.
    held: int
    retrying: int
    # This counts the triggers that are in a `sleep` or a `wait_for`.
    paused: int
    next_run: datetime | None
    last_runtime: datetime | None
    counts: dict[Status, int]
    # A client with only a reader's token gets null here.
    definition: Flow | None


class HeldKey(Reply):
    """Describes a key whose first trigger has failed for good."""

    # This is the key's value. It is null if the delivery had none, or it can no longer be read.
    key: str | None
    trigger_id: str
    last_error: str | None
    attempts: int
    failed_at: datetime | None
    # This many later triggers of the key wait.
    behind: int
    # If a batch has failed, it had this many members. `behind` counts all but the first.
    batch: int | None = None


class Refusal(Reply):
    """Stands for `count` requests refused for one reason, the last at `time`."""

    time: datetime
    status: int
    reason: str
    count: int = 1


class WebhookStatus(Reply):
    name: str
    # A generated path is as good as a token, so only the admin token gets this.
    url: str | None
    needs_token: bool
    active: bool
    reason: str | None
    flows: list[str]
    waiting: int
    refusals: list[Refusal]
    # These flows have a `wait_for` step that names it. Its deliveries start only those in `flows`.
    awaited_by: list[str] = []


class TopicStatus(Reply):
    name: str
    # A NATS consumer reads its events here.
    subject: str
    flows: list[str]
    awaited_by: list[str]
    waiting: int


class Added(Reply):
    # This is null if the event was dropped, because one with its id had been added before.
    trigger_id: str | None


StepWay = Literal["ran", "journal", "passed over", "paused", "failed", "cancelled"]


class StepStatus(Reply):
    name: str
    # With "journal" it did not run, and its result came from the trigger's journal.
    way: StepWay
    milliseconds: float


class Attempt(Reply):
    """Describes one cycle of a trigger. `attempt` starts at 1 again after a pause."""

    flow: str
    run_id: str | None
    attempt: int
    status: Status
    started_at: datetime
    finished_at: datetime
    error: str | None
    # These are the steps that it reached.
    steps: list[StepStatus]


class TriggerRun(Reply):
    """Says how far one flow has got with a trigger. `run_id` is the latest run that took it."""

    flow: str
    status: Status
    run_id: str | None
    attempts: int
    last_error: str | None
    waiting_for: str | None
    # If this is true, nothing more will happen until someone activates, retries or discards.
    stopped: bool
    parked: bool = False
    retry_at: datetime | None = None
    # The trigger has failed for good, and later ones of its key wait behind it.
    held: bool = False
    # This is the id of the earlier trigger of its key that it waits for.
    behind: str | None = None
    pause: Pause | None = None
    # Its last cycle was a batch, whose first trigger has this id.
    batch: str | None = None
    # This is the flow's `result`. Lists of triggers leave it out.
    result: Any = None


class TriggerStatus(Reply):
    id: str
    status: Status
    kind: str
    webhook: str | None
    received_at: datetime
    due_at: datetime | None
    # After downtime, one tick can stand for this many instants of its schedule.
    ticks: int | None
    # This says why the trigger was not run, if it was skipped.
    reason: str | None
    replay_of: str | None
    content_type: str | None
    size: int
    last_error: str | None
    waiting_for: str | None
    runs: list[TriggerRun]
    # An event of a topic names it here as well as in `webhook`, and the trigger that emitted it.
    topic: str | None = None
    caused_by: str | None = None
    # A flow's `debounce` has skipped it for this newer trigger.
    superseded_by: str | None = None
    labels: dict[str, str] = {}
    # Its content is gone for good, and only this status is left.
    erased: bool = False

    @property
    def first_result(self) -> Any:
        return next((run.result for run in self.runs if run.result is not None), None)

    @property
    def at_rest(self) -> bool:
        """Tells whether the status is final, or nothing more will happen until someone acts."""
        moving = any(not (run.status.final or run.stopped) for run in self.runs)
        return self.status.final or bool(self.runs and not moving)


class StoredRequest(Reply):
    """Holds what is stored of a trigger's request, apart from its body."""

    id: str
    kind: Kind
    method: str
    headers: list[tuple[str, str]]
    query: str
    received_at: datetime
    due_at: datetime | None


class EmittedEvent(Reply):
    id: str
    topic: str


class Act(Reply):
    """Says what a person has done. `by` is a user's name, or "admin"."""

    time: datetime
    by: str
    action: str
    flow: str | None
    target: str | None
    # It was done to this many triggers, of which this is the first.
    count: int
    trigger_id: str | None


class Replayed(Reply):
    id: str
    status: Status
    received_at: datetime


class Cause(Reply):
    """Stands for one flow's open failures whose errors differ only in numbers, ids and values."""

    # The filter `cause` takes this.
    cause: str
    flow: str
    state: Literal["parked", "held", "retrying"]
    count: int
    # These three are of the latest.
    error: str
    trigger_id: str
    failed_at: datetime


class TriggerDetail(TriggerStatus):
    # If several flows have a result, this is the first. `runs` has each.
    result: Any = None
    # Readers get none of these.
    attempts: list[Attempt] = []
    # These are the first 1,000 events that it has emitted. Readers get none.
    emitted: list[EmittedEvent] = []
    replays: list[Replayed] = []
    acts: list[Act] = []
    log: list[LogLine] = []


class RunStatus(Reply):
    id: str
    flow: str
    status: Status
    kind: str
    cycles: int
    started_at: datetime
    finished_at: datetime | None
    error: str | None
    reason: str | None


class CycleStatus(Reply):
    id: str
    status: Status
    attempt: int
    started_at: datetime
    finished_at: datetime
    error: str | None
    # Each step that the cycle reached has its duration here, in milliseconds.
    steps: list[float]
    # It was in the batch whose first trigger has this id.
    batch: str | None = None


class RunDetail(RunStatus):
    steps: list[str] = []
    triggers: list[CycleStatus] = []
    log: list[LogLine] = []


class Started(Reply):
    trigger_id: str


class Affected(Reply):
    """Names a trigger that was replayed or discarded. `trigger_ids` are a replay's new ones."""

    id: str
    trigger_ids: list[str] = []
    # The trigger was replayed or discarded for these flows.
    flows: list[str] = []
    # Triggers with the same value go on from a batch's journal, if one request replays them all.
    group: str | None = None


class Passed(Reply):
    id: str
    reason: str


class Handled(Reply):
    count: int
    items: list[Affected]
    passed_over: list[Passed]
    # A dry run says here what the operator has to decide before the request is carried out.
    question: str | None = None

    @property
    def flows(self) -> list[str]:
        return sorted({flow for item in self.items for flow in item.flows})


class Backfilled(Reply):
    trigger_ids: list[str]


class Preview(Reply):
    next: list[str]
    description: str


class Usage(Reply):
    month: str
    plan: str | None
    metered: bool
    runs: int
    monthly_runs: int | None
    remaining_runs: int | None
    excess_runs: int
    plus_runs: int
    runtime_seconds: float
    excess_runtime_seconds: float


class NewToken(Reply):
    """The token is shown only in this reply, because only its hash is stored."""

    token: str


class Finding(Reply):
    level: Literal["ok", "warning", "problem"]
    what: str
    advice: str = ""


class Applied(Reply):
    changes: list[Change]
    # Each webhook or URL trigger that was added or changed has its address here.
    urls: dict[str, str]
    # These tell of problems that did not stop the apply, such as code that no runner has loaded.
    warnings: list[str] = []
