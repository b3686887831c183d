"""Starts one worker process, passes on its messages, breaks into it, and reports its death."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

import msgspec
import psutil

from tidegate.basics import wall_clock
from tidegate.basics.processes import descendants, kill_group, kill_tree
from tidegate.basics.units import MIB
from tidegate.project.secrets import step_environment
from tidegate.service.warden import Warden
from tidegate_runner import protocol
from tidegate_runner.pool.codebase import Loadout, nameless_file
from tidegate_runner.protocol import (
    Counts,
    Delayed,
    Done,
    Frames,
    FromStrand,
    Halt,
    Heard,
    Interrupt,
    Marked,
    Printed,
    Ready,
    ToRunner,
    ToWorker,
    frame,
)

ROLLBACK_SECONDS = 2.0
# Once a cycle will not stop, the others in its worker have this long to end.
OTHERS_SECONDS = 30.0
_DRAIN_SECONDS = 0.5


class Died(NamedTuple):
    code: int
    # The worker had written this but not yet sent it, as with the report of a segmentation fault.
    output: str
    # No other strand was in the worker.
    alone: bool
    # The runner killed the worker because of these strands, which would not stop.
    stubborn: frozenset[int]
    # It died by itself, or was killed for not answering. Any of its cycles may be the cause.
    unexplained: bool


class Listener(Protocol):
    """Follows one strand. The lanes provide it, which the pool must not import."""

    def hear(self, message: FromStrand) -> None: ...

    def delayed(self, seconds: float) -> None: ...

    def died(self, death: Died) -> None: ...


class WorkerProcess(asyncio.SubprocessProtocol):
    def __init__(self, loadout: Loadout, warden: Warden, output: int, counts: Counts) -> None:
        self.loadout = loadout
        self.alive = True
        # Each flow that it has run has the time of the first loan here, by its id.
        self.flows: dict[str, float] = {}
        self.marked = Marked(frozenset(), spent=False)
        self.strands: dict[int, Listener] = {}
        # Its cycles have taken this many seconds since it was lent.
        self.worked = 0.0
        self.on_untied: Callable[[Printed], None] = lambda line: None
        self._warden = warden
        self._output = output
        self.counts = counts
        # It has sent this many `Noted` messages.
        self.noted = 0
        self._frames: Frames[ToRunner] = Frames(msgspec.msgpack.Decoder(ToRunner))
        self._children: list[psutil.Process] = []
        self._loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[str | None] = self._loop.create_future()
        # These strands are past their time for rollback, and these are known to be at fault.
        self._overdue: set[int] = set()
        self._heard: set[int] = set()
        self._doomed = self._dismissed = self._killed = False
        self._exited = self._drained = self._death_reported = False

    @classmethod
    async def start(
        cls, loadout: Loadout, warden: Warden, lock: int, memory_limit: int
    ) -> "WorkerProcess":
        (reading, writing), counts = os.pipe(), nameless_file()
        worker, code = cls(loadout, warden, reading, Counts(counts)), loadout.code
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: worker,
                # -P keeps a project file named like a standard module from breaking the start.
                *(sys.executable, "-P", "-m", "tidegate_runner.worker.main"),
                *map(str, (code.descriptor, reading, counts, memory_limit)),
                stderr=writing,
                cwd=code.folder,
                env=step_environment(loadout.hidden),
                pass_fds=(code.descriptor, reading, counts, lock),
                start_new_session=True,
            )
        except OSError:
            os.close(reading)
            raise
        finally:
            os.close(writing)
            os.close(counts)
        if (last_words := await worker._ready) is not None:
            raise OSError(f"a worker ended as it started: {last_words}")
        return worker

    @property
    def is_usable(self) -> bool:
        return self.alive and not (self.marked.spent or self._doomed or self._overdue)

    def send(self, message: ToWorker) -> None:
        pipe = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        if self.alive and not pipe.is_closing():
            pipe.write(frame(message))

    def halt(self, strand: int) -> None:
        self.counts.halts += 1
        self.send(Halt(strand))

    def interrupt_only_cycle(self) -> None:
        """Gives rollback a moment, then kills the worker and its children in any case."""
        if self.alive and not self._doomed:
            # They are listed first, because a process cannot be traced once its parent has gone.
            self._doomed, self._children = True, descendants(self._pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, protocol.INTERRUPT)
            self._loop.call_later(ROLLBACK_SECONDS, self.kill)

    def interrupt(self, strand: int) -> None:
        """Ends one of several cycles. Killing the worker is the last resort."""
        self.send(Interrupt(strand))
        self._loop.call_later(ROLLBACK_SECONDS, self._check_stopped, strand)

    def _check_stopped(self, strand: int) -> None:
        if strand in self.strands:
            if not self._overdue:
                self._deadline = self._loop.call_later(OTHERS_SECONDS, self.kill)
                for other in self.strands:
                    self.halt(other)
            self._overdue.add(strand)
            self._kill_if_all_overdue()

    def _kill_if_all_overdue(self) -> None:
        if self._overdue and len(self._overdue) == len(self.strands):
            self.kill()

    def dismiss(self) -> None:
        """Kills the worker for a reason that is none of its cycles' doing."""
        self._dismissed = True
        self.kill()

    def kill(self) -> None:
        if self._children or not self._exited:
            kill_tree(self._pid, self._children)
        self._children = []
        self.alive = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._pid = self._transport.get_pid()
        self._warden.watch(self._pid)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        try:
            messages = self._frames.feed(data)
        except msgspec.DecodeError:
            # A step has written to the worker's own pipe.
            return self.kill()
        for message in messages:
            self._take(message)
        return None

    def _take(self, message: ToRunner) -> None:
        match message:
            case Done():
                self._done(message)
            case Ready():
                # A runner that is stopping no longer waits for the worker.
                if not self._ready.done():
                    self._ready.set_result(None)
            case Marked():
                self.marked = message
            case Delayed():
                self._heard.add(message.culprit)
                for strand in self.strands.keys() - {message.culprit}:
                    self.strands[strand].delayed(message.seconds)
            case Heard():
                self._heard.add(message.strand)
            case _ if listener := self.strands.get(message.strand):
                listener.hear(message)
            case Printed():
                self.on_untied(message)

    def _done(self, done: Done) -> None:
        listener = self.strands.pop(done.strand, None)
        self._heard.discard(done.strand)
        if done.strand in self._overdue:
            self._overdue.discard(done.strand)
            if not self._overdue:
                self._deadline.cancel()
        # The kill comes before the news, so that what the cycle left cannot overlap the next one.
        if self._doomed or (self.marked.spent and not self.strands):
            self.kill()
        self._kill_if_all_overdue()
        if listener:
            listener.hear(done)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._drained = True
            if self._exited:
                self._report_death()

    def process_exited(self) -> None:
        self._killed, self._exited, self.alive = not self.alive, True, False
        kill_group(self._pid)
        self._warden.release(self._pid)
        # Its unread messages tell in which cycle it died, but a stray child may keep the pipe open.
        delay = 0 if self._drained else _DRAIN_SECONDS
        self._loop.call_later(delay, self._report_death)

    def _report_death(self) -> None:
        if self._death_reported:
            return
        self._death_reported, unsent = True, b""
        os.set_blocking(self._output, False)
        with contextlib.suppress(BlockingIOError):
            unsent = os.read(self._output, MIB)
        os.close(self._output)
        code = self._transport.get_returncode() or 0
        output = unsent.decode(errors="replace").strip()
        self._transport.close()
        if not self._ready.done():
            self._ready.set_result(output)
        listeners, self.strands = list(self.strands.values()), {}
        stubborn = frozenset(self._overdue & self._heard if self._killed else ())
        if len(listeners) > 1 and output:
            self.on_untied(Printed(0, wall_clock.now(), "ERROR", output, None, False))
        unexplained = not (stubborn or self._dismissed)
        for listener in listeners:
            listener.died(Died(code, output, len(listeners) == 1, stubborn, unexplained))
