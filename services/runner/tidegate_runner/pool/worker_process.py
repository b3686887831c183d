"""The runner's handle on one worker."""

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

_LAST_WORDS_WAIT = 0.5


class Died(NamedTuple):
    code: int
    # What it had written but not yet sent, such as the report of a segmentation fault.
    output: str


class Mark(NamedTuple):
    """The runner's own note in a worker's inbox, behind all that the worker has said so far."""

    run_id: str
    act: Callable[[], Awaitable[None]]


class WorkerProcess(asyncio.SubprocessProtocol):
    def __init__(self, loadout: Loadout, warden: Warden, output: int) -> None:
        self.loadout = loadout
        self.alive = True
        # The seconds that its last run spent on cycles.
        self.worked = 0.0
        self._warden = warden
        self._output = output
        self._frames: Frames[ToRunner] = Frames(msgspec.msgpack.Decoder(ToRunner))
        self._inbox: list[ToRunner | Died | Mark] = []
        self._children: list[psutil.Process] = []
        self._news = asyncio.Event()
        self._exited = self._drained = self._buried = False

    @classmethod
    async def start(cls, loadout: Loadout, warden: Warden, lock: int) -> "WorkerProcess":
        reading, writing = os.pipe()
        worker, code = cls(loadout, warden, reading), loadout.code
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: worker,
                # -P: a project file named like a standard module must not break the start.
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
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._news.wait()
        messages, self._inbox = self._inbox, []
        return messages

    def post(self, mark: Mark) -> None:
        self._inbox.append(mark)
        self._news.set()

    def interrupt(self) -> None:
        if self.alive:
            # Noted first: once the step's own child has gone, its children cannot be traced.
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
        self._news.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._drained = True
            if self._exited:
                self._bury()

    def process_exited(self) -> None:
        self._exited, self.alive = True, False
        kill_group(self._pid)
        self._warden.release(self._pid)
        # Its last messages tell which cycle it died in. A stray child may hold the pipe open.
        asyncio.get_running_loop().call_later(0 if self._drained else _LAST_WORDS_WAIT, self._bury)

    def _bury(self) -> None:
        if self._buried:
            return
        self._buried, output = True, b""
        os.set_blocking(self._output, False)
        with contextlib.suppress(BlockingIOError):
            output = os.read(self._output, MIB)
        os.close(self._output)
        code = self._transport.get_returncode() or 0
        self._inbox.append(Died(code, output.decode(errors="replace").strip()))
        self._news.set()
        self._transport.close()
