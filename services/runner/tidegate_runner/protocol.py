"""Holds all that a runner and its workers share: messages, their framing and a few conventions."""

import mmap
import os
import signal
from datetime import datetime
from functools import lru_cache
from typing import Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from tidegate.basics.units import KIB
from tidegate.bodies.flow_responses import Response
from tidegate.model import keys
from tidegate.model.events import Journal, Level, TriggerEvent
from tidegate.project.definitions import Flow
from tidegate.service.traces import Span
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.steps.outline import Outline
from tidegate.steps.pause_step import PauseWanted
from tidegate.steps.values import Value

T = TypeVar("T")

# The runner sends this signal to break into a step.
INTERRUPT = signal.SIGUSR1
MAX_LINE = 16 * KIB
# Nothing starts while an outcome or a journal's entry this old is unrecorded, which limits what a
# crash repeats.
MAX_UNRECORDED_SECONDS = 0.1


# All of a run's triggers share one state, or each key has its own, or they can have none.
StateBy = Literal["flow", "key", "nothing"]


class Message(Struct, tag=True, array_like=True, gc=False):
    """A message travels as MessagePack, after four bytes that give its length."""


class Job(Message):
    """Says what all cycles of one run have in common."""

    run_id: str
    flow_id: str
    name: str
    # The flow travels as JSON, because MessagePack cannot hold every integer that it may contain.
    definition: bytes
    values: dict[str, Value]
    actual_runtime: datetime
    last_runtime: datetime | None
    # Other cycles may be in progress in the worker at the same time.
    shared: bool
    zone: str
    topics: frozenset[str]
    largest_event: int
    # These are the flow's secrets, by the name of each one's variable.
    secrets: dict[str, str]
    state_by: StateBy
    clock_origin: float | None

    @property
    def outline(self) -> Outline:
        return _outline(self.definition)

    @property
    def flow(self) -> Flow:
        return self.outline.flow


@lru_cache(maxsize=64)
def _outline(definition: bytes) -> Outline:
    return Outline(msgspec.json.decode(definition, type=Flow))


class OfStrand(Message):
    """Names the strand, and with it the cycle in progress, that the message is about."""

    strand: int


class Assignment(OfStrand):
    """The triggers are run one after the other, until one of them fails."""

    triggers: list[TriggerEvent]
    attempts: list[int]
    # The triggers at these places have had a cycle before, and so may have a journal in the log.
    again: list[int]
    # These are the states of the triggers' keys, where they are not empty.
    states: dict[str, bytes]
    # If the only trigger is the first of a batch, these are the others.
    others: list[TriggerEvent]


class Work(Message):
    job: Job
    strands: list[Assignment]


class Recorded(OfStrand):
    """This many of the strand's outcomes are in the log."""

    count: int


class Halt(OfStrand):
    """The strand must start no further cycle."""


class Interrupt(OfStrand):
    """Breaks into a cycle in a shared worker. A worker that has only one gets a signal instead."""


class Payload(OfStrand):
    """This brings the large body that the worker asked for, or None if it is no longer stored."""

    body: bytes | None


class ChildAnswered(OfStrand):
    result: ChildResult


class Recalled(OfStrand):
    """This brings what earlier attempts have added to the trigger's journal."""

    journal: Journal


class Staged(OfStrand):
    seq: int


class Ready(Message):
    """The worker has started."""


class Marked(Message):
    """Says what the cycles have done to their process."""

    # Each of these flows and modules has changed it, so it suits only flows that have them all.
    by: frozenset[str]
    # It must get no more work.
    spent: bool


class Delayed(Message):
    """A step has blocked the event loop, which is not the other cycles' time."""

    seconds: float
    culprit: int


class Heard(OfStrand):
    """The cycle has been interrupted. If it goes on, that is its own doing."""


class PayloadWanted(OfStrand):
    name: str


class JournalWanted(OfStrand):
    pass


class CopyWanted(OfStrand):
    """A trigger that pauses needs a large body of its own. An empty Payload confirms the copy."""


class StageWanted(OfStrand):
    """This part of a large emission must be stored before the cycle's outcome can name it."""

    # It is JSON, because MessagePack would not take the bodies as they are.
    events: bytes


class Noted(OfStrand):
    """This adds to the journal of the cycle in progress."""

    entries: Journal


class ChildAsked(OfStrand):
    wanted: ChildWanted


class Responded(OfStrand):
    response: Response


class Printed(OfStrand):
    """Output that cannot be tied to a cycle has the strand 0."""

    time: datetime
    level: Level
    text: str
    step: int | None
    cut: bool


class Ended(OfStrand):
    """The cycle in progress has committed or rolled back."""

    started_at: datetime
    finished_at: datetime
    warned: bool = False
    error: str | None = None
    interrupted: bool = False
    permanent: bool = False
    filtered: bool = False
    # This names the failed step without the error's text, so it is safe to show to the sender.
    step: str = ""
    steps: list[float] = []
    # A server asked for this many seconds to pass before the next attempt.
    least_wait: float = 0
    # The user's Python has raised the error, which may be down to the state of the process.
    raised: bool = False
    recalled: list[int] = []
    passed_over: list[int] = []
    pause: PauseWanted | None = None
    result: bytes | None = None
    # This is an Emission, as JSON.
    emission: bytes | None = None
    state: bytes | None = None
    # The members of a batch at these places do not match `when`.
    left_out: list[int] = []


class Done(OfStrand):
    """The strand starts no further cycle."""


Question = PayloadWanted | JournalWanted | CopyWanted | StageWanted | ChildAsked
Answer = Payload | Recalled | Staged | ChildAnswered
ToWorker = Work | Recorded | Halt | Interrupt | Answer
FromStrand = Question | Noted | Responded | Printed | Ended | Heard | Done
ToRunner = Ready | Marked | Delayed | FromStrand

_encoder = msgspec.msgpack.Encoder()


def frame(message: ToWorker | ToRunner) -> bytearray:
    buffer = bytearray(4)
    _encoder.encode_into(message, buffer, 4)
    buffer[:4] = (len(buffer) - 4).to_bytes(4)
    return buffer


class Frames(Generic[T]):
    def __init__(self, decoder: "msgspec.msgpack.Decoder[T]") -> None:
        self._decode = decoder.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        buffer, messages, start = self._buffer, [], 0
        buffer += data
        with memoryview(buffer) as view:
            while (end := start + 4 + int.from_bytes(view[start : start + 4])) <= len(view):
                messages.append(self._decode(view[start + 4 : end]))
                start = end
        del buffer[:start]
        return messages


class Counts:
    """Holds what the runner tells a worker through shared memory, as a message could come late."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, 16)
        self._counts = memoryview(mmap.mmap(descriptor, 16)).cast("q")

    @property
    def halts(self) -> int:
        """A strand goes on only once its worker has read this many. Discards rely on that."""
        return self._counts[0]

    @halts.setter
    def halts(self, count: int) -> None:
        self._counts[0] = count

    @property
    def stored(self) -> int:
        """This many `Noted` messages are in the log, or need not be. A sync step can see this."""
        return self._counts[1]

    @stored.setter
    def stored(self, count: int) -> None:
        self._counts[1] = count


def state_key(by: StateBy, trigger: TriggerEvent) -> str:
    return keys.of(trigger) if by == "key" else keys.NONE


def paused_object(trigger: TriggerEvent, flow_id: str, seq: int) -> str | None:
    """Names the copy of a large body that a trigger takes into its pause."""
    return trigger.object and f"{trigger.trigger_id}.{flow_id}.{seq}"


def clean(text: str) -> str:
    """Escapes lone surrogates, which JSON can bring into a step's text and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def owners(flow_id: str, flow: Flow) -> frozenset[str]:
    """Returns the names under which a flow's code can mark a worker: its id and its modules."""
    modules = (step.python.partition(":")[0] for step in flow.steps if step.python)
    return frozenset((flow_id, *modules))


def cycle_span(run_id: str, trigger: TriggerEvent) -> Span | None:
    received = trigger.traceparent and Span.of(trigger.traceparent)
    return received.child(run_id) if received else None
