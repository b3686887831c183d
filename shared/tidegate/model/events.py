"""Defines every event in the log. `cloudevents` wraps them for storage."""

from datetime import datetime
from typing import Literal

from msgspec import Raw

from tidegate.basics.ranges import END, Range
from tidegate.basics.statuses import Status
from tidegate.model.subjects import Lane
from tidegate.project.definitions import Flow, General, Kind, Project, Record, Variable, Webhook

# Places map each queue's subject to the sequence of the last trigger that has been dealt with.
Places = dict[str, int]
# A journal maps the name of each thing that has been done to its result. An empty one undoes that.
Journal = dict[str, bytes]
Level = Literal["INFO", "WARNING", "ERROR"]


class Event(Record, frozen=True):
    """An event's class name is its CloudEvents type."""


# The definitions stream


class AppliedWebhook(Record, frozen=True):
    id: str
    name: str
    path: str
    definition: Webhook
    # While no flow is attached, these are the places at which the next one will start.
    places: Places = {}
    unattached_at: datetime | None = None
    # This never shrinks, because a gateway may store into a lane just after it was removed.
    lanes: int = 1
    # A topic is kept as a webhook without a path.
    is_topic: bool = False

    def url(self, base_url: str) -> str:
        return f"{base_url}/hooks/{self.path}"


class AppliedFlow(Record, frozen=True):
    id: str
    name: str
    definition: Flow
    # The flow started from these places when it was attached to its webhook.
    places: Places = {}
    url_id: str | None = None
    # An interval counts from `anchor`. The present schedule's ticks count from `scheduled_at`.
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
    """Records one apply, or one edit through the API. A null entry removes that name."""

    by: Literal["file", "api"]
    general: General | None = None
    variables: dict[str, Variable | None] = {}
    webhooks: dict[str, AppliedWebhook | None] = {}
    flows: dict[str, AppliedFlow | None] = {}
    # Each key that changed in the project file has the digest of its new value here.
    filed: dict[str, str | None] = {}
    # Where an edit through the API stays in force for such a key, this keeps the file's value.
    file: Project | None = None
    # Removed flows leave their last run times here, as their history may go before they return.
    last_runtimes: dict[str, datetime] = {}
    discards: list[Discard] = []
    # A change too large for one message is stored in the object of this name instead.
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


class RetryRequested(Event, frozen=True):
    """Ends the wait of one trigger that is held, or that waits for a retry."""

    flow: str
    flow_id: str
    trigger_id: str
    seq: int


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
    """For each entry's queue and flow, the catalog drops the discards that end by its `until`."""

    discards: list[Discard]


# The trigger stream


class Past(Record, frozen=True):
    """Holds what a trigger brings along when it comes back from a pause, or from being parked."""

    # Idempotency keys go by this id, or else by the trigger's own. `wait_for` counts from `seq`.
    trigger_id: str
    seq: int
    journal: Journal = {}
    # It goes on after the pause of this name, which this delivery may have ended.
    pause: str | None = None
    delivery: "TriggerReceived | None" = None


# Runners hold many thousands of triggers and outcomes, which the collector need not go through.
class TriggerEvent(Event, frozen=True, gc=False):
    trigger_id: str
    kind: Kind
    received_at: datetime
    # The gateway knew this revision of the catalog. No runner uses an older one for this trigger.
    revision: int
    webhook: str | None = None
    flow: str | None = None
    method: str = "POST"
    headers: list[tuple[str, str]] = []
    query: str = ""
    size: int = 0
    body: bytes = b""
    # A large body is stored in the object of this name instead of in `body`.
    object: str | None = None
    due_at: datetime | None = None
    actual_runtime: datetime | None = None
    last_runtime: datetime | None = None
    sets_last_runtime: bool = False
    # If another flow started this one, these variables hold what that flow's caller sent.
    from_caller: list[str] = []
    # These are the first 32 bits of the key's hash, which choose the lane, and the other 96.
    key: int = 0
    key_tail: str = ""
    # This names the gateway at which the sender waits for the flow's response.
    reply_to: str | None = None
    replay_of: str | None = None
    # A replay for only some of a webhook's flows lists their ids. The other flows pass over it.
    only_for: list[str] = []
    # If traces are on, this identifies the span in which the gateway received the trigger.
    traceparent: str | None = None
    past: Past | None = None
    # Its pause ended at this time. It has kept its id, and is only for the flow that paused it.
    woken_at: datetime | None = None
    # This trigger has emitted it, at the end of a chain of `depth` events, or raised this alarm.
    caused_by: str | None = None
    depth: int = 0
    labels: dict[str, str] = {}

    def is_for(self, flow_id: str) -> bool:
        return not self.only_for or flow_id in self.only_for

    @property
    def objects(self) -> list[str]:
        """Names the large bodies that are purged with this trigger."""
        delivery = self.past.delivery if self.past else None
        return list(filter(None, (self.object, delivery.object if delivery else None)))

    def as_received(self) -> "TriggerReceived":
        fields = {name: getattr(self, name) for name in TriggerEvent.__struct_fields__}
        return TriggerReceived(**fields)

    @property
    def content_type(self) -> str:
        for name, value in self.headers:
            if name == "content-type":
                return value
        return ""


class TriggerReceived(TriggerEvent, frozen=True):
    pass


class RunDue(TriggerEvent, frozen=True):
    """Records a tick, or holds the whole of a delayed trigger whose time has come.

    A tick that names a webhook only lets its flow take triggers from that webhook's queue.
    """

    # After downtime, one tick can stand for this many instants of its schedule.
    ticks: int = 1
    # If set, the schedule has been dealt with up to this time, which is later than `due_at`.
    through: datetime | None = None


class TriggerWoken(TriggerEvent, frozen=True):
    """Holds the whole of a trigger whose pause has ended, back in its queue."""


class PausesSettled(Event, frozen=True):
    """This is stored in one guarded batch with the woken triggers, so each pause ends once."""

    # A pause is known by its flow's id, and by the sequence that its trigger had when it paused.
    pauses: dict[str, list[int]]
    settled_at: datetime
    # With this, the triggers were dropped and not woken. They are then all of one flow.
    reason: str | None = None


class OutboxRelayed(Event, frozen=True):
    """This is stored in one guarded batch with a flow's events, so each is added exactly once."""

    # Everything before the EventsEmitted at `seq` has been added, and `count` of its own events.
    seq: int
    count: int
    # This is true if that is all of them.
    whole: bool
    # These two show if another event has taken that sequence, as after a restore.
    checksum: int
    relayed_at: datetime


class TickSkipped(Event, frozen=True):
    trigger_id: str
    flow: str
    due_at: datetime
    reason: str
    ticks: int = 1
    through: datetime | None = None
    # This is the sequence of the last RunDue before this event.
    last_due: int = 0


class DelayEnded(Event, frozen=True):
    """This is stored in one guarded batch with RunDue, so only one scheduler releases a trigger."""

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
    # This is true if the failure stopped the lane only because too many keys are held.
    held: bool = False


class Failure(Record, frozen=True):
    """Says what has gone wrong so far with the first unfinished trigger of a key."""

    seq: int
    attempts: int
    # The next three matter only while the trigger waits for a retry.
    retry_at: datetime | None = None
    retries: int = 0
    since: datetime | None = None
    # An activation or a request to retry ends the wait if it is later than this revision.
    activation: int = 0
    held: bool = False
    # Its cycle was in progress when a process died this often, and `deaths` of those were runners.
    crashes: int = 0
    deaths: int = 0
    # A batch has the key's triggers up to `last`. Its journal stays with the one at `origin`.
    last: int = 0
    origin: int = 0
    # The flow had this `size` then. A smaller one splits the batch.
    size: int = 0


class Unfinished(Record, frozen=True):
    """Stands for the `count` triggers of one key, from `seq` to `last`, that are not final."""

    seq: int
    last: int
    # This includes triggers that have been discarded, until the lane comes to them.
    count: int = 1
    failure: Failure | None = None
    # If this is false, the first of them lies at `seq` or later, and has yet to be found.
    found: bool = True


class Alarm(Record, frozen=True):
    """Stands for a start of the `on_failure` flow that has yet to be stored."""

    run_id: str
    trigger_id: str
    error: str
    deactivated: bool
    # It continues the failed trigger's chain of events, or a loop through it would never end.
    depth: int = 0

    @property
    def id(self) -> str:
        return f"{self.run_id}.{self.trigger_id}"


class LaneState(Record, frozen=True):
    """Holds the part of a lane's state that stays small. Every event of the lane repeats it."""

    places: Places = {}
    # Between its place and this sequence, a queue's triggers are final unless their key says not.
    read: Places = {}
    # This is the last trigger of a queue that has finished, if it lies past the place.
    finished: Places = {}
    # While a run is open, or many triggers are being gathered, this is the id of the runner.
    owner: str | None = None
    # This many keys are held.
    held: int = 0
    # Only format 1 has these two. A runner moves them into the lane's tables.
    failures: dict[str, Failure] = {}
    alarms: list[Alarm] = []
    stop: Stop | None = None
    last_runtime: datetime | None = None
    failed_runs: int = 0
    # If a tick's run was cut short, this counts the cycles that the tick has already had.
    tick_cycles: int = 0
    # Tidegate itself cut off this trigger's run, so the plan does not count its next run.
    prepaid: int | None = None
    # No cycle starts under an older catalog revision, so this one's discards are sure to hold.
    revision: int = 0
    # It has saved a key's `ctx.state`, so a runner must read those before it starts a cycle.
    saves_state: bool = False


class Changes(Record, frozen=True):
    """Holds changes to a lane's tables, which can be large. A null entry removes that name."""

    # These are the unfinished keys, by queue and name.
    keys: dict[str, dict[str, Unfinished | None]] = {}
    alarms: dict[str, Alarm | None] = {}
    # A snapshot lists the sequences of each open run's events here, by the run's id.
    runs: dict[str, list[int]] = {}


class Pause(Record, frozen=True):
    """Says in which step a trigger has paused, and until when at the latest."""

    step: str
    until: datetime
    # A delivery to this webhook can end the pause earlier.
    webhook: str | None = None


class Outcome(Record, frozen=True, gc=False):
    """Says what one cycle made of its trigger. QUEUED means it waits again; SCHEDULED, a pause."""

    id: str
    status: Status
    seq: int
    received_at: datetime
    size: int
    started_at: datetime
    finished_at: datetime
    attempt: int = 1
    error: str | None = None
    # This says why the trigger was not run, if it was skipped.
    reason: str | None = None
    retry_at: datetime | None = None
    parked: bool = False
    held: bool = False
    content_type: str = ""
    due_at: datetime | None = None
    ticks: int | None = None
    replay_of: str | None = None
    # Each step that the cycle reached has its duration here, in milliseconds.
    steps: list[float] = []
    # The steps with these numbers were taken from the journal, or were passed over.
    recalled: list[int] = []
    passed_over: list[int] = []
    pause: Pause | None = None
    woken_at: datetime | None = None
    caused_by: str | None = None
    # It was in a batch. The first member, which has this id, has the log, the steps and the result.
    batch: str | None = None

    @property
    def is_cycle(self) -> bool:
        """Tells whether this outcome stands for its cycle, as only one of a batch does."""
        return self.batch in (None, self.id)


class LaneEvent(Event, frozen=True, kw_only=True):
    flow: str
    flow_id: str
    lane_number: int = 0
    kind: str = ""
    queue: str = ""
    webhook: str | None = None
    state: LaneState
    changes: Changes | None = None
    # The lane's events after this sequence add up to its tables. Without it, those are empty.
    base: int | None = None

    @property
    def lane(self) -> Lane:
        return Lane(self.flow, self.flow_id, self.lane_number)


class LaneRestated(LaneEvent, frozen=True, kw_only=True):
    """Stores a lane's state outside a run, or a part of a snapshot of its tables."""


class TriggersSkipped(LaneEvent, frozen=True, kw_only=True):
    """Moves a flow's place without a run."""

    triggers: list[Outcome]


class RunEvent(LaneEvent, frozen=True, kw_only=True):
    run_id: str
    runner: str
    started_at: datetime
    # When a scheduled flow takes from its webhook, this is the sequence of the tick that let it.
    tick: int | None = None
    # These are the sequences of the triggers whose cycles are in progress: the first, and the rest.
    current: int | None = None
    beside: list[int] = []

    @property
    def running(self) -> list[int]:
        return [self.current, *self.beside] if self.current else []


class RunStarted(RunEvent, frozen=True, kw_only=True):
    steps: list[str] = []


class RunProgressed(RunEvent, frozen=True, kw_only=True):
    # This is the sequence of RunStarted.
    opened: int
    triggers: list[Outcome]


class RunFinished(RunEvent, frozen=True, kw_only=True):
    status: Status
    finished_at: datetime
    triggers: list[Outcome]
    # RunProgressed has already reported this many of `triggers`.
    reported: int = 0
    reason: str | None = None
    # This many further members of batches did not fit here, and are only in RunProgressed.
    omitted: int = 0

    @property
    def error(self) -> str | None:
        """Gives the last failure for good, or else the last one that will be retried."""
        failed = [o for o in self.triggers if o.error and o.is_cycle]
        failed.sort(key=lambda o: not o.retry_at)
        return failed[-1].error if failed else None


class RunCounted(Event, frozen=True):
    """This is stored in one batch with RunStarted. `runs` is the month's total so far."""

    month: str
    runs: int
    run_id: str


class TriggerParked(Event, frozen=True):
    """This is stored in one batch with its outcome. Its copy of the trigger outlasts retention."""

    flow: str
    flow_id: str
    queue: str
    outcome: Outcome
    trigger: TriggerReceived
    # This is true if the event was only stored again, so that older events can be purged.
    restated: bool = False


class ParkingEnded(Event, frozen=True):
    """The trigger was replayed or discarded, or its flow removed, as `outcome` says."""

    flow: str
    flow_id: str
    queue: str
    webhook: str | None
    outcome: Outcome
    kind: str = "webhook"


class Awaited(Record, frozen=True):
    """Stands for the first delivery with this key past the sequence `after`, or since `since`."""

    webhook_id: str
    key: str
    after: int
    since: datetime | None = None


class TriggerPaused(Event, frozen=True):
    """This is stored in one batch with its outcome. It holds the trigger as it will be woken."""

    flow: str
    flow_id: str
    queue: str
    outcome: Outcome
    trigger: TriggerReceived
    awaited: Awaited | None = None
    # This is true if the event was only stored again, so that older events can be purged.
    restated: bool = False


class PausesEnded(Event, frozen=True):
    """Repeats the PausesSettled at `settled`, so that this stream alone says which are open."""

    settled: int
    pauses: dict[str, list[int]] = {}
    settled_at: datetime | None = None
    reason: str | None = None


class StepsJournalled(Event, frozen=True):
    """Adds to the journals of these triggers of one queue, by their sequences."""

    queue: str
    journals: dict[int, Journal]


class Emitted(Record, frozen=True):
    topic: str
    trigger_id: str
    # This is the event's JSON.
    body: Raw
    id: str | None = None


class Emission(Record, frozen=True):
    """Holds what one cycle has emitted: the EventsStaged at these sequences, and then `events`."""

    caused_by: str
    depth: int
    events: list[Emitted]
    staged: list[int] = []
    traceparent: str | None = None


class EventsStaged(Event, frozen=True):
    """Holds a part of a large emission. It counts only once an EventsEmitted names it."""

    events: list[Emitted]


class EventsEmitted(Event, frozen=True):
    """This is stored in one batch with the outcomes of the cycles that emitted them."""

    flow_id: str
    emissions: list[Emission]
    # The catalog of this revision has their topics.
    revision: int


class StatesSaved(Event, frozen=True):
    """Holds keys' `ctx.state`, in one batch with their lane's event. An empty one is removed."""

    flow_id: str
    states: dict[str, bytes]


class StatesRestated(Event, frozen=True):
    """Repeats states as they were at the sequence `as_of`, so that the log up to there can go."""

    as_of: int
    states: dict[str, bytes]
    # With this one, all of the flow's states have been repeated.
    is_last: bool = False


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
    # These lie behind a trigger that still waits, and are purged one by one.
    triggers: list[int] = []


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


# An erased line has this in place of its trigger's sequence, and keeps the others' numbers.
ERASED_LINE = -1


class Line(Record, frozen=True):
    time: datetime
    level: Level
    message: str
    seq: int
    step: int | None = None


class OutputLogged(Event, frozen=True):
    """Holds what steps print. It has its own subject, so readers of run events can skip it."""

    run_id: str
    flow: str
    # This numbers the first line within its run, which makes a repeated append harmless.
    first: int
    lines: list[Line]


class ResultsStored(Event, frozen=True):
    """Holds the flow's `result`, as JSON, for some of a run's triggers, by their sequences."""

    run_id: str
    flow: str
    results: dict[int, str]


class CancelRequested(Event, frozen=True):
    run_id: str
    # If set, only this trigger's cycle is cancelled, and only while it is in progress.
    trigger_id: str | None = None


class Acted(Event, frozen=True):
    """Says what a person has done. An act on very many triggers takes several of these."""

    by: str
    action: str
    acted_at: datetime
    flow: str | None = None
    # This names what else it was done to, such as a run or the definitions that have changed.
    target: str | None = None
    trigger_ids: list[str] = []


class Erased(Record, frozen=True):
    """Keeps the facts of a trigger's arrival, or of one of its wakes, for its status."""

    queue: str
    kind: str
    webhook: str | None
    facts: Outcome


class SharedCycle(Record, frozen=True):
    """Names a batch by its first member, which has the log, result and journal of them all."""

    flow_id: str
    run_id: str
    trigger_id: str
    seq: int


class TriggersErased(Event, frozen=True):
    """Hides these finished triggers' content at once, and has the queue service remove it."""

    triggers: list[Erased]
    batches: list[SharedCycle]


class ErasureProgressed(Event, frozen=True):
    """Guards what is stored again in an erasure, so that no outdated copy follows a later one."""

    # All is removed that the TriggersErased up to this sequence name.
    done: int
