"""Starts one worker process, exchanges messages with it, and reports its death."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Awaitable, Callable
from typing import NamedTuple, cast

import msgspec
import psutil

from tidegate.basics.units import MIB
from tidegate.service.warden import Warden, descendants, kill_group, kill_tree
from tidegate_runner import protocol
from tidegate_runner.pool.codebase import Loadout, step_environment
from tidegate_runner.protocol import Frames, ToRunner, ToWorker, frame

_DRAIN_SECONDS = 0.5


class Died(NamedTuple):
    code: int
    # The worker had written this but not yet sent it, as with the report of a segmentation fault.
    output: str


class Mark(NamedTuple):
    """The runner queues this action to run after all that the worker has sent so far."""

    run_id: str
    act: Callable[[], Awaitable[None]]


class WorkerProcess(asyncio.SubprocessProtocol):
    def __init__(self, loadout: Loadout, warden: Warden, output: int) -> None:
        self.loadout = loadout
        self.alive = True
        # The worker's last run spent this many seconds on cycles.
        self.worked = 0.0
        self._warden = warden
        self._output = output
        self._frames: Frames[ToRunner] = Frames(msgspec.msgpack.Decoder(ToRunner))
        self._inbox: list[ToRunner | Died | Mark] = []
        self._children: list[psutil.Process] = []
        self._arrived = asyncio.Event()
        self._exited = self._drained = self._death_reported = False

    @classmethod
    async def start(cls, loadout: Loadout, warden: Warden, lock: int) -> "WorkerProcess":
        reading, writing = os.pipe()
        worker, code = cls(loadout, warden, reading), loadout.code
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: worker,
                # -P keeps a project file named like a standard module from breaking the start.
                *(sys.executable, "-P", "-m", "tidegate_runner.worker.main"),
                *(str(code.descriptor), str(reading)),
                stderr=writing,
                cwd=code.folder,
                env=step_environment(loadout.hidden),
                pass_fds=(code.descriptor, reading, lock),
                start_new_session=True,
            )
        except OSError:
            os.close(reading)
            raise
        finally:
            os.close(writing)
        if isinstance(first := (await worker.receive(None))[0], Died):
            raise OSError(f"a worker ended as it started: {first.output}")
        return worker

    def send(self, message: ToWorker) -> None:
        pipe = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        if self.alive and not pipe.is_closing():
            pipe.write(frame(message))

    async def receive(self, timeout: float | None) -> list[ToRunner | Died | Mark]:
        if not self._inbox:
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._arrived.wait()
        messages, self._inbox = self._inbox, []
        return messages

    def post(self, mark: Mark) -> None:
        self._inbox.append(mark)
        self._arrived.set()

    def interrupt(self) -> None:
        if self.alive:
            # They are listed first, because a process cannot be traced once its parent has gone.
            self._children = descendants(self._pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, protocol.INTERRUPT)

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
            self._inbox += self._frames.feed(data)
        except msgspec.DecodeError:
            # A step has written to the worker's own pipe.
            self.kill()
        self._arrived.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._drained = True
            if self._exited:
                self._report_death()

    def process_exited(self) -> None:
        self._exited, self.alive = True, False
        kill_group(self._pid)
        self._warden.release(self._pid)
        # Its unread messages tell in which cycle it died, but a stray child may keep the pipe open.
        delay = 0 if self._drained else _DRAIN_SECONDS
        asyncio.get_running_loop().call_later(delay, self._report_death)

    def _report_death(self) -> None:
        if self._death_reported:
            return
        self._death_reported, output = True, b""
        os.set_blocking(self._output, False)
        with contextlib.suppress(BlockingIOError):
            output = os.read(self._output, MIB)
        os.close(self._output)
        code = self._transport.get_returncode() or 0
        self._inbox.append(Died(code, output.decode(errors="replace").strip()))
        self._arrived.set()
        self._transport.close()
