"""Lends workers to runs, first come first served, and starts more only when runs keep waiting."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from weakref import WeakValueDictionary

import structlog

from tidegate.service.warden import Warden
from tidegate_runner.pool.codebase import Codebase, Loadout
from tidegate_runner.pool.worker_process import WorkerProcess

logger = structlog.get_logger()

# Starting a worker takes longer than most runs, so a run first waits this long for one to be free.
_WAIT_FOR_RETURN = 0.02
# A short run mostly waits for the broker, and this many runs can usefully wait at the same time.
_OVERLAPPING_RUNS = 4
_SHORT_SECONDS = 0.005
_IDLE_SECONDS = 60


class Pool:
    def __init__(self, codebase: Codebase, size: int, warden: Warden, lock: int) -> None:
        self._codebase = codebase
        self._size = size
        self._warden = warden
        self._lock = lock
        self._idle: list[tuple[WorkerProcess, float]] = []
        self._lent: set[WorkerProcess] = set()
        self._waiting: deque[tuple[str, asyncio.Future[WorkerProcess]]] = deque()
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._last_short_run = 0.0
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lend(self, flow_id: str) -> AsyncIterator[WorkerProcess]:
        # One flow may use three quarters of the workers, so that other flows still get some.
        share = self._shares.setdefault(flow_id, asyncio.Semaphore(max(self._size * 3 // 4, 1)))
        async with share:
            lent: asyncio.Future[WorkerProcess] = asyncio.get_running_loop().create_future()
            self._waiting.append((flow_id, lent))
            self._hand_out()
            worker = await lent
            worker.worked = 0
            try:
                yield worker
            finally:
                now = time.monotonic()
                # Only short runs keep the pool from growing, as slow steps gain from more workers.
                if worker.worked < _SHORT_SECONDS and self.suits(worker, self._next_flow):
                    self._last_short_run = now
                self._lent.discard(worker)
                self._idle.append((worker, now))
                self._hand_out()

    @property
    def _next_flow(self) -> str | None:
        return self._waiting[0][0] if self._waiting else None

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

    def suits(self, worker: WorkerProcess, flow_id: str | None) -> bool:
        return worker.alive and self._codebase.suits(worker.loadout, flow_id)

    async def refresh(self) -> None:
        """Brings the code and the workers up to date after the catalog has changed."""
        await self._codebase.catch_up()
        self._hand_out()
        self._changed.set()

    async def maintain(self) -> None:
        """Keeps one worker ready, so that a trigger need not wait for one to start."""
        while True:
            self._hand_out()
            self._changed.clear()
            # A run that still waits has found no idle worker with its flow's code.
            flow_id = self._next_flow
            ready = any(self.suits(worker, flow_id) for worker, _ in self._idle)
            if ready or len(self._lent) >= self._size:
                timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._changed.set)
                await self._changed.wait()
                timer.cancel()
            elif self._lent and self._keeps_up():
                await asyncio.sleep(_WAIT_FOR_RETURN)
            elif loadout := self._codebase.loadout(flow_id):
                await self._add(loadout)
            else:
                await self._codebase.catch_up()

    def _keeps_up(self) -> bool:
        """Tells whether short runs return their workers so often that more would not help."""
        if len(self._lent) < _OVERLAPPING_RUNS < len(self._waiting):
            return False
        patience = _WAIT_FOR_RETURN * min(len(self._lent), _OVERLAPPING_RUNS)
        return time.monotonic() - self._last_short_run < patience

    async def _add(self, loadout: Loadout) -> None:
        try:
            worker = await WorkerProcess.start(loadout, self._warden, self._lock)
        except OSError as error:
            logger.error("worker_not_started", error=str(error))
            await asyncio.sleep(1)
            return
        self._idle.append((worker, time.monotonic()))

    def _hand_out(self) -> None:
        self._retire()
        # A run with no suitable worker keeps its slot, or other flows could overtake it for ever.
        unsuited: list[tuple[str, asyncio.Future[WorkerProcess]]] = []
        while self._idle and self._waiting and len(self._lent) + len(unsuited) < self._size:
            flow_id, lent = self._waiting.popleft()
            if lent.cancelled():
                continue
            # The worker that was used last most likely has the flow's modules imported.
            idle = next((one for one in reversed(self._idle) if self.suits(one[0], flow_id)), None)
            if idle is None:
                unsuited.append((flow_id, lent))
                continue
            self._idle.remove(idle)
            self._lent.add(idle[0])
            lent.set_result(idle[0])
        self._waiting.extendleft(reversed(unsuited))
        if unsuited or not self._idle:
            self._changed.set()

    def _retire(self) -> None:
        kept: list[tuple[WorkerProcess, float]] = []
        for worker, since in reversed(self._idle):
            # One worker for each version of the code stays ready, however long it has been idle.
            wanted = time.monotonic() - since < _IDLE_SECONDS or not any(
                other.loadout.covers(worker.loadout) for other, _ in kept
            )
            useful = worker.alive and self._codebase.suits_any(worker.loadout)
            # Keeping one more than can be lent stops flows with different code evicting each other.
            if wanted and useful and len(kept) <= self._size:
                kept.insert(0, (worker, since))
            else:
                worker.kill()
        self._idle = kept
