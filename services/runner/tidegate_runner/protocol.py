"""Holds all that a runner and its workers share: messages, their framing and a few conventions."""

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
Content = TypeVar("Content", bytes, memoryview)

# The runner sends this signal to break into a step.
INTERRUPT = signal.SIGUSR1
MAX_LINE = 16 * KIB


class PackedCode(NamedTuple, Generic[Content]):
    files: dict[bytes, Content]
    # Tidegate imports these top-level modules itself, so no project file may take their place.
    reserved: frozenset[str]


class Message(Struct, tag=True, array_like=True, gc=False):
    """A message travels as MessagePack, after four bytes that give its length."""


class Job(Message, dict=True, gc=True):
    run_id: str
    name: str
    # The flow travels as JSON, because MessagePack cannot hold every integer that it may contain.
    definition: bytes
    values: dict[str, Value]
    actual_runtime: datetime
    last_runtime: datetime | None
    max_runtime: float
    # After this time on the monotonic clock, no cycle starts except the run's first.
    start_by: float
    # This is the first trigger's attempt. Only the head of a queue can have failed before.
    attempt: int
    triggers: list[TriggerEvent]

    @cached_property
    def flow(self) -> Flow:
        return msgspec.json.decode(self.definition, type=Flow)


class Recorded(Message):
    """This many of the run's outcomes are in the log."""

    count: int


class Halt(Message):
    """The worker must start no further cycle of this run."""


class Payload(Message):
    """This brings the large body that the worker asked for, or None if it is no longer stored."""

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
    # This names the failed step without the error's text, so it is safe to show to the sender.
    step: str = ""
    steps: list[float] = []
    # A server asked for this many seconds to pass before the next attempt.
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
    """Escapes lone surrogates, which JSON can bring into a step's text and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def cycle_span(run_id: str, trigger: TriggerEvent) -> Span | None:
    received = trigger.traceparent and Span.of(trigger.traceparent)
    return received.child(run_id) if received else None
