"""Lends workers to runs, first come first served, and starts more only when runs keep waiting."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from weakref import WeakValueDictionary

import structlog

from tidegate.catalog import Catalog
from tidegate.live_catalog import LiveCatalog
from tidegate.warden import Warden
from tidegate_runner.worker_process import WorkerProcess

logger = structlog.get_logger()

# Starting a worker takes longer than most runs, so a run first waits this long for one to be free.
_PATIENCE = 0.02
# A short run is mostly a wait for the broker, which this many can spend together.
_OVERLAPPING = 4
_LIGHT_SECONDS = 0.005
_IDLE_SECONDS = 60


def step_environment(catalog: Catalog) -> dict[str, str]:
    """The runner's environment without Tidegate's own settings and without any secret."""
    hidden = {secret.env for secret in catalog.secrets}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in hidden and not name.startswith("TIDEGATE_")
    }


class Pool:
    def __init__(
        self, project: Path, size: int, catalog: LiveCatalog, warden: Warden, lock: int
    ) -> None:
        self._project = project
        self._size = size
        self._catalog = catalog
        self._warden = warden
        self._lock = lock
        self._idle: list[tuple[WorkerProcess, float]] = []
        self._lent: set[WorkerProcess] = set()
        self._waiting: deque[asyncio.Future[WorkerProcess]] = deque()
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._last_return = 0.0
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lend(self, flow_id: str) -> AsyncIterator[WorkerProcess]:
        # One flow's lanes never get every worker.
        share = self._shares.setdefault(flow_id, asyncio.Semaphore(max(self._size * 3 // 4, 1)))
        async with share:
            turn: asyncio.Future[WorkerProcess] = asyncio.get_running_loop().create_future()
            self._waiting.append(turn)
            self._hand_out()
            worker = await turn
            worker.worked = 0
            try:
                yield worker
            finally:
                now = time.monotonic()
                # Slow steps gain from more workers, however many return. A busy broker does not.
                if worker.worked < _LIGHT_SECONDS:
                    self._last_return = now
                self._lent.discard(worker)
                self._idle.append((worker, now))
                self._hand_out()

    @property
    def starved(self) -> bool:
        return bool(self._waiting) and len(self._lent) >= self._size

    @contextlib.contextmanager
    def aside(self, worker: WorkerProcess) -> Iterator[None]:
        """A run that waits for another flow frees its slot, or a full pool would deadlock."""
        self._lent.discard(worker)
        self._hand_out()
        try:
            yield
        finally:
            if worker.alive:
                self._lent.add(worker)

    def is_fresh(self, worker: WorkerProcess) -> bool:
        return worker.alive and worker.code_revision == self._catalog.current.code_revision

    def refresh(self) -> None:
        self._changed.set()

    async def maintain(self) -> None:
        """Keeps one worker ready, so that a trigger need not wait for one to start."""
        while True:
            self._changed.clear()
            self._retire()
            if self._idle or len(self._lent) >= self._size:
                await self._pause(_IDLE_SECONDS)
            elif self._lent and self._keeps_up():
                await asyncio.sleep(_PATIENCE)
            else:
                await self._add()

    def _keeps_up(self) -> bool:
        """Runs that wait only for the broker return together, and more workers would not help."""
        if len(self._lent) < _OVERLAPPING < len(self._waiting):
            return False
        patience = _PATIENCE * min(len(self._lent), _OVERLAPPING)
        return time.monotonic() - self._last_return < patience

    async def _pause(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._changed.set)
        await self._changed.wait()
        timer.cancel()

    async def _add(self) -> None:
        catalog = self._catalog.current
        environment = step_environment(catalog)
        try:
            worker = await WorkerProcess.start(
                self._project, environment, catalog.code_revision, self._warden, self._lock
            )
        except OSError as error:
            logger.error("worker_not_started", error=str(error))
            await asyncio.sleep(1)
            return
        self._idle.append((worker, time.monotonic()))
        self._hand_out()

    def _hand_out(self) -> None:
        self._retire()
        while self._idle and self._waiting and len(self._lent) < self._size:
            turn = self._waiting.popleft()
            if not turn.cancelled():
                # The one used last, which most likely has the flow's code loaded.
                worker, _ = self._idle.pop()
                self._lent.add(worker)
                turn.set_result(worker)
        if not self._idle:
            self._changed.set()

    def _retire(self) -> None:
        kept: list[tuple[WorkerProcess, float]] = []
        for worker, since in reversed(self._idle):
            if self.is_fresh(worker) and (not kept or time.monotonic() - since < _IDLE_SECONDS):
                kept.insert(0, (worker, since))
            else:
                worker.kill()
        self._idle = kept
