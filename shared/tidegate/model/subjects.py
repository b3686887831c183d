"""Names every NATS subject. Only checked names and generated ids may be put into them."""

from typing import NamedTuple

DEFINITIONS = "tidegate.definitions"
DISCARDS = "tidegate.discards"
# A request to `tidegate.in.<webhook>` triggers a webhook without HTTP. It is not an event.
IN = "tidegate.in"
ALL_QUEUES = "tidegate.triggers.>"
WORKED_QUEUES = ("tidegate.triggers.webhook.>", "tidegate.triggers.flow.>")
ALL_DELAYED = "tidegate.triggers.delayed.>"
ALL_PARKED = "tidegate.parked.>"
# Events that fill lost sequences go here. It looks like a queue so that retention purges it.
LOST = "tidegate.triggers.lost.log.0"
# An event goes here if its topic has been removed since its cycle began. No flow reads it.
REMOVED_TOPICS = "tidegate.triggers.webhook.removed.0"
# Pauses are settled in the trigger stream, under a subject that looks like a queue as well.
SETTLED = "tidegate.triggers.settled.pauses.0"
PAUSED = "tidegate.pauses.begun"
PAUSES_ENDED = "tidegate.pauses.ended"
ALL_PAUSES = "tidegate.pauses.*"
ALL_JOURNALS = "tidegate.journals.>"
ALL_LANE_JOURNALS = "tidegate.journals.lane.>"
ALL_KEPT_JOURNALS = "tidegate.journals.trigger.>"
_TOPICS = "tidegate.topics."
ALL_TOPICS = f"{_TOPICS}*"
ALL_OUTBOXES = "tidegate.outbox.>"
ALL_STATES = "tidegate.state.>"
RETENTION = "tidegate.retention"
ACTS = "tidegate.acts"
ERASED = "tidegate.erasures.requested"
ERASURE_PROGRESS = "tidegate.erasures.progress"
ALL_ERASURES = "tidegate.erasures.*"
ALL_OUTPUT = "tidegate.output.>"
ALL_RUNS = "tidegate.runs.>"
ALL_LANES = "tidegate.runs.*.*.*"

# Signals stay outside `tidegate.>`, so that everything under it is an event.
REPLIES = "_TIDEGATE.replies"
REPORTS = "_TIDEGATE.reports"
CODE = "_TIDEGATE.code"
TROUBLES = "_TIDEGATE.troubles"
WAKE = "_TIDEGATE.wake"
STATE = "_TIDEGATE.state"
FAILED = "_TIDEGATE.failed"


class Lane(NamedTuple):
    """Names a flow's part of the run stream. Guarded appends give it one owner at a time."""

    flow: str
    flow_id: str
    number: int = 0

    @property
    def subject(self) -> str:
        return f"tidegate.runs.{self.flow}.{self.flow_id}.{self.number}"

    @property
    def output(self) -> str:
        return f"tidegate.output.{self.flow}.{self.flow_id}"

    @property
    def journal(self) -> str:
        """The journals of cycles in progress go here, for whoever takes the lane over."""
        return f"tidegate.journals.lane.{self.flow_id}.{self.number}"

    @classmethod
    def of(cls, subject: str) -> "Lane":
        flow, flow_id, number = subject.split(".")[2:]
        return cls(flow, flow_id, int(number))


def webhook_queue(webhook_id: str, lane: int = 0) -> str:
    return f"tidegate.triggers.webhook.{webhook_id}.{lane}"


def manual_queue(flow_id: str) -> str:
    """Manual starts have their own queue, because they run even while the flow is inactive."""
    return f"tidegate.triggers.flow.{flow_id}.manual"


def call_queue(flow_id: str) -> str:
    """This queue holds the calls of a flow's URL trigger, and its starts by other flows."""
    return f"tidegate.triggers.flow.{flow_id}.calls"


def tick_queue(flow_id: str) -> str:
    """Appends to this queue name the last sequence they expect, so each tick is stored once."""
    return f"tidegate.triggers.flow.{flow_id}.ticks"


def parked(flow_id: str) -> str:
    """Each parked trigger has a subject below this one, named by its id."""
    return f"tidegate.parked.trigger.{flow_id}"


def kept_journal(flow_id: str, seq: int | str) -> str:
    """A trigger whose cycle did not succeed keeps its journal here."""
    return f"tidegate.journals.trigger.{flow_id}.{seq}"


def topic(name: str) -> str:
    """Subscribers read a topic here. Its queue also holds what is only for its flows."""
    return _TOPICS + name


def topic_of(subject: str) -> str | None:
    return subject[len(_TOPICS) :] if subject.startswith(_TOPICS) else None


def states(flow_id: str, part: str = "*") -> str:
    """`part` is "saved" or "restated"."""
    return f"tidegate.state.{part}.{flow_id}"


def outbox(flow_id: str) -> str:
    return f"tidegate.outbox.emitted.{flow_id}"


def staged(flow_id: str) -> str:
    return f"tidegate.outbox.staged.{flow_id}"


def relayed(flow_id: str) -> str:
    """It looks like a queue so that retention purges it."""
    return f"tidegate.triggers.relayed.{flow_id}.0"


def all_lanes_of(webhook_id: str) -> str:
    return f"tidegate.triggers.webhook.{webhook_id}.*"


def webhook_state(webhook: str) -> str:
    return f"tidegate.webhooks.{webhook}"


def shared_value(kind: str, owner: str) -> str:
    """Replicas share rates, throttles and refusals here. "meters" is part of the stored format."""
    return f"_TIDEGATE.meters.{kind}.{owner}"


def queue_lane(queue: str) -> int:
    return int(queue.rpartition(".")[2]) if queue_kind(queue) == "webhook" else 0


def usage(month: str) -> str:
    return f"tidegate.usage.{month}"


def delayed(flow_id: str) -> str:
    """Each delayed trigger has a subject below this one, named by its id."""
    return f"tidegate.triggers.delayed.{flow_id}"


def queue_kind(queue: str) -> str:
    """Returns "webhook", "manual", "calls", "ticks" or "delayed"."""
    parts = queue.split(".")
    return parts[4] if parts[2] == "flow" else parts[2]


def queue_owner(queue: str) -> str:
    """Returns the id of the webhook or flow that a queue belongs to."""
    return queue.split(".")[3]


def flow_state(flow: str) -> str:
    return f"tidegate.flows.{flow}"


def cancel(run_id: str) -> str:
    return f"tidegate.cancels.{run_id}"


def wake(runner: str) -> str:
    """A runner that hears of work for another's lane passes the signal on here."""
    return f"{WAKE}.{runner}"


def heartbeat(runner: str) -> str:
    return f"_TIDEGATE.heartbeats.{runner}"


def stored(stream: str, subject: str = ">") -> str:
    """The broker announces a message on this subject once it has stored it."""
    return f"_TIDEGATE.stored.{stream}.{subject}"
