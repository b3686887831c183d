"""Keeps child processes running, and takes them along when it ends, however it ends."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import structlog

from tidegate.basics.processes import kill_group, kill_tree
from tidegate.service import pulse
from tidegate.service.settings import EXIT_CANNOT_START
from tidegate.service.warden import Warden

logger = structlog.get_logger()

STOP_SECONDS = 12.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_TRIES_AT_START = 3
_HEALTHY_AFTER = 3.0


async def _kill_if_silent(name: str, pid: int, watched: pulse.Pulse) -> None:
    """A gateway that hangs would keep its share of the port's connections."""
    await watched.until_silent()
    logger.error("process_hangs", process=name)
    kill_tree(pid)


class Supervisor:
    def __init__(self, lock: int) -> None:
        self._lock = lock
        self._warden = Warden([lock])
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._stopped: set[str] = set()
        # Until everything is up, a child's refusal to start is final.
        self.starting = True
        self.gave_up: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path | None = None,
        *,
        holds_lock: bool = False,
        beats: bool = False,
    ) -> None:
        """With `beats`, the process keeps a pulse, and is replaced when that stops."""

        async def run(watched: pulse.Pulse) -> int:
            # In its own session a child misses Ctrl-C, so the supervisor can stop them in order.
            process = await asyncio.create_subprocess_exec(
                *command,
                env={**environment, **watched.environment},
                cwd=folder,
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=[watched.writing, *([self._lock] if holds_lock else [])],
            )
            if not beats:
                return await self._until_exit(name, process)
            watching = asyncio.create_task(_kill_if_silent(name, process.pid, watched))
            try:
                return await self._until_exit(name, process)
            finally:
                watching.cancel()

        async def keep() -> None:
            pause, failures = _FIRST_PAUSE, 0
            while name not in self._stopped:
                began = time.monotonic()
                with pulse.opened() as watched:
                    code = await run(watched)
                if name in self._stopped:
                    return
                failures += code > 0
                if self.starting and (code == EXIT_CANNOT_START or failures >= _TRIES_AT_START):
                    return self._give_up(name)
                healthy = time.monotonic() - began > _HEALTHY_AFTER
                pause = _FIRST_PAUSE if healthy else min(2 * pause, _LONGEST_PAUSE)
                logger.warning("process_restarting", process=name, exit_code=code)
                await asyncio.sleep(pause)

        self._keepers[name] = asyncio.create_task(keep())
        self._keepers[name].add_done_callback(lambda task: self._on_keeper_done(name, task))

    async def stop(self, *names: str, patience: float = 0) -> None:
        """Kills the processes that have not ended STOP_SECONDS after the `patience` has passed."""
        self._stopped.update(names)
        for name in names:
            self.terminate(name)
        if keepers := [self._keepers[name] for name in names if name in self._keepers]:
            await asyncio.wait(keepers, timeout=patience + STOP_SECONDS)
            self.kill(*names)
            await asyncio.wait(keepers)

    def terminate(self, name: str) -> None:
        """Asks the process to end. It is started again unless it has been stopped."""
        with contextlib.suppress(KeyError, ProcessLookupError):
            self._processes[name].terminate()

    def kill(self, *names: str) -> None:
        """Kills the named processes for good, or all of them if none is named."""
        self._stopped.update(names or self._keepers)
        for name, process in self._processes.items():
            if not names or name in names:
                kill_tree(process.pid)

    def close(self) -> None:
        self._warden.close()

    async def _until_exit(self, name: str, process: asyncio.subprocess.Process) -> int:
        self._processes[name] = process
        self._warden.watch(process.pid)
        if name in self._stopped:
            process.kill()
        code = await process.wait()
        del self._processes[name]
        kill_group(process.pid)
        self._warden.release(process.pid)
        return code

    def _on_keeper_done(self, name: str, keeper: asyncio.Task[None]) -> None:
        if not keeper.cancelled() and (error := keeper.exception()):
            logger.error("process_not_started", process=name, error=str(error))
            self._give_up(name)

    def _give_up(self, name: str) -> None:
        if not self.gave_up.done():
            self.gave_up.set_result(name)
