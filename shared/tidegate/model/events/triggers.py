"""Defines the events by which triggers and ticks enter their queues."""

from datetime import datetime

from tidegate.model.events.event import Event, Journal
from tidegate.project.definitions import Kind, Record


class ParkedBatch(Record, frozen=True):
    """Says of a parked trigger, and of its replay, with which others it shares a journal."""

    # The batch had `count` members, and the first of them had this id.
    first: str
    count: int
    # Its journal is what the flow keeps under these sequences. An erasure finds it only there.
    journals: list[int]


class Past(Record, frozen=True):
    """Holds what a trigger brings along when it comes back from a pause, or from being parked."""

    # Idempotency keys go by this id, or else by the trigger's own. `wait_for` counts from `seq`.
    trigger_id: str
    seq: int
    journal: Journal = {}
    # It goes on after the pause of this name, which this delivery may have ended.
    pause: str | None = None
    delivery: "TriggerReceived | None" = None
    # This is set only if every member of that batch is being replayed.
    batch: ParkedBatch | None = None

    @property
    def is_its_own(self) -> bool:
        """Tells whether the trigger has got some way by itself, and so can join no batch."""
        return bool(self.journal or self.pause)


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
    def parked_batch(self) -> ParkedBatch | None:
        return self.past.batch if self.past else None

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
