"""What the HTTP API answers."""

from datetime import datetime
from typing import Generic, Literal, TypeVar

from msgspec import Struct

from tidegate.basics.statuses import Status
from tidegate.model.changes import Change
from tidegate.model.events import Level
from tidegate.project.definitions import Flow

T = TypeVar("T")


class Reply(Struct, rename="camel"):
    pass


class Page(Reply, Generic[T]):
    items: list[T]
    next: str | None


class Problem(Reply, omit_defaults=True):
    """RFC 9457 problem details."""

    type: str
    title: str
    status: int
    detail: str
    errors: list[str] = []


class ApiError(Exception):
    """`status` is the HTTP status, or 0 if the gateway gave no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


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
    # Of its URL trigger, without the token.
    url: str | None
    waiting: int
    next_run: datetime | None
    last_runtime: datetime | None
    counts: dict[Status, int]
    # Null for a reader.
    definition: Flow | None


class Refusal(Reply):
    """`count` refusals in a row for the same reason, the last of them at `time`."""

    time: datetime
    status: int
    reason: str
    count: int = 1


class WebhookStatus(Reply):
    name: str
    url: str
    needs_token: bool
    active: bool
    reason: str | None
    flows: list[str]
    waiting: int
    refusals: list[Refusal]


class TriggerRun(Reply):
    """What one flow has made of a trigger so far. `run_id` is the latest run that took it."""

    flow: str
    status: Status
    run_id: str | None
    attempts: int
    last_error: str | None
    waiting_for: str | None
    # Nothing more will happen until someone activates the flow.
    stopped: bool
    parked: bool = False
    retry_at: datetime | None = None


class TriggerStatus(Reply):
    id: str
    status: Status
    kind: str
    webhook: str | None
    received_at: datetime
    due_at: datetime | None
    # How many instants a tick stands for.
    ticks: int | None
    # Why it was not run.
    reason: str | None
    replay_of: str | None
    content_type: str | None
    size: int
    last_error: str | None
    waiting_for: str | None
    runs: list[TriggerRun]

    @property
    def at_rest(self) -> bool:
        """It is final, or every flow that has yet to finish it has stopped."""
        moving = any(not (run.status.final or run.stopped) for run in self.runs)
        return self.status.final or bool(self.runs and not moving)


class TriggerDetail(TriggerStatus):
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
    # How many milliseconds each step took, as far as the cycle got.
    steps: list[float]


class RunDetail(RunStatus):
    steps: list[str] = []
    triggers: list[CycleStatus] = []
    log: list[LogLine] = []


class Started(Reply):
    trigger_id: str


class Affected(Reply):
    """A trigger that a replay or discard took. `trigger_ids` are the new triggers of a replay."""

    id: str
    trigger_ids: list[str] = []
    # The flows that it was taken for.
    flows: list[str] = []


class Passed(Reply):
    id: str
    reason: str


class Handled(Reply):
    count: int
    items: list[Affected]
    passed_over: list[Passed]
    # Of a dry run: what the operator has to decide before the request is carried out.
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
    """Shown this once. Only its hash is stored."""

    token: str


class Finding(Reply):
    level: Literal["ok", "warning", "problem"]
    what: str
    advice: str = ""


class Applied(Reply):
    changes: list[Change]
    # The address of each webhook or URL trigger that was added or changed.
    urls: dict[str, str]
    # What the operator must know besides, such as code that no runner has loaded.
    warnings: list[str] = []
