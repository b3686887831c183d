"""What a runner and its workers say to each other, as length-prefixed MessagePack."""

import signal
from datetime import datetime
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from tidegate.basics.units import KIB
from tidegate.bodies.flow_responses import Response
from tidegate.model.events import Level, TriggerEvent
from tidegate.project.definitions import Flow
from tidegate.service.traces import Span
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.steps.values import Value

T = TypeVar("T")


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Job(Message, dict=True, gc=True):
    run_id: str
    name: str
    # As JSON: MessagePack cannot hold every integer that a definition can.
    definition: bytes
    values: dict[str, Value]
    actual_runtime: datetime
    last_runtime: datetime | None
    max_runtime: float
    # On the monotonic clock: no cycle but the first starts later.
    start_by: float
    # Of the first trigger. Only the head of a queue can have failed before.
    attempt: int
    triggers: list[TriggerEvent]

    @cached_property
    def flow(self) -> Flow:
        return msgspec.json.decode(self.definition, type=Flow)


class Recorded(Message):
    """This many of the run's outcomes are in the log."""

    count: int


class Halt(Message):
    """Start no further cycle."""


class Payload(Message):
    """None if the object is gone."""

    body: bytes | None


class PermitGiven(Message):
    pass


class Ready(Message):
    """The worker has started, or has ended its job."""


class PayloadWanted(Message):
    name: str


class PermitWanted(Message):
    """A throttled flow asks before each cycle that runs steps, unless it is the run's first."""


class Responded(Message):
    response: Response


class Printed(Message):
    time: datetime
    level: Level
    text: str
    step: int | None
    cut: bool


class Ended(Message):
    """The cycle in progress has committed or rolled back."""

    started_at: datetime
    finished_at: datetime
    warned: bool = False
    error: str | None = None
    interrupted: bool = False
    permanent: bool = False
    filtered: bool = False
    # The step that failed, as a caller may hear of it.
    step: str = ""
    steps: list[float] = []
    # The seconds that must pass before the next attempt, as a server asked.
    least_wait: float = 0


ToWorker = Job | Recorded | Halt | Payload | ChildResult | PermitGiven
ToRunner = Ready | PayloadWanted | ChildWanted | PermitWanted | Responded | Printed | Ended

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


def clean(text: str) -> str:
    """Lone surrogates, which JSON can smuggle into a step's text, cannot be encoded."""
    return text.encode(errors="backslashreplace").decode()


MAX_LINE = 16 * KIB

INTERRUPT = signal.SIGUSR1

Content = TypeVar("Content", bytes, memoryview)


class PackedCode(NamedTuple, Generic[Content]):
    files: dict[bytes, Content]
    # The top-level names that mean to Tidegate what they mean without the project.
    reserved: frozenset[str]


def cycle_span(run_id: str, trigger: TriggerEvent) -> Span | None:
    received = trigger.traceparent and Span.of(trigger.traceparent)
    return received.child(run_id) if received else None
