"""Lends workers to runs, first come first served, and starts more only when runs keep waiting."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from tidegate.service.settings import Settings
from tidegate.service.warden import Warden
from tidegate_runner.pool.codebase import Codebase, Loadout
from tidegate_runner.pool.renewals import Renewals
from tidegate_runner.pool.worker_process import WorkerProcess
from tidegate_runner.protocol import Printed

logger = structlog.get_logger()

# Starting a worker takes longer than most runs, so a run first waits this long for one to be free.
_WAIT_FOR_RETURN = 0.02
# A short run mostly waits for the broker, and this many runs can usefully wait at the same time.
_OVERLAPPING_RUNS = 4
_SHORT_SECONDS = 0.005
_IDLE_SECONDS = 60
# A run that ends this soon is back before a spare worker could be ready, so none is started for it.
_SPARE_AFTER = 0.2
# A run that must be alone waits this long for the others to end.
_SOLITUDE_SECONDS = 10
# While others wait, a shared worker takes no new run for a time, so that it can become free.
_DRAINING_SECONDS, _DRAINS_EVERY = 2.0, 4.0
_MOST_RENEWING = 3


class Claim(NamedTuple):
    flow_id: str
    flow: str
    # A worker suits the flow if no one but these has marked it.
    owners: frozenset[str]
    # This many flows can wait above it in `flow` steps. They must not keep it from a worker.
    depth: int = 0
    # The flow's other runs may use the worker too.
    shared: bool = False
    alone: bool = False


class Request(NamedTuple):
    claim: Claim
    since: float
    lent: "asyncio.Future[WorkerProcess]"


@dataclass
class _Loan:
    claim: Claim
    runs: int = 0
    drained_at: float = field(default_factory=lambda: time.monotonic() - _DRAINING_SECONDS)


class Pool:
    def __init__(
        self,
        codebase: Codebase,
        settings: Settings,
        warden: Warden,
        lock: int,
        on_untied: Callable[[Printed], None],
    ) -> None:
        self.renewals = Renewals()
        self._codebase = codebase
        self._size = settings.workers
        # One flow may use three quarters of the workers, so that other flows still get some.
        self._share = max(self._size * 3 // 4, 1)
        self._memory_limit = settings.worker_memory
        self._warden = warden
        self._lock = lock
        self._on_untied = on_untied
        self._idle: list[tuple[WorkerProcess, float]] = []
        self._loans: dict[WorkerProcess, _Loan] = {}
        # This counts the workers that each flow has, by its id.
        self._lent: Counter[str] = Counter()
        self._shared: dict[str, WorkerProcess] = {}
        self._waiting: dict[int, deque[Request]] = {}
        # This request could have a worker, but none of the idle ones suits it.
        self._unsuited: Claim | None = None
        self._last_short_run = self._last_lent = 0.0
        self._changed = asyncio.Event()

    def ask(self, claim: Claim) -> Request:
        """Cancel the request's future to withdraw it."""
        request = Request(claim, time.monotonic(), asyncio.get_running_loop().create_future())
        if not self._join(request):
            self._waiting.setdefault(claim.depth, deque()).append(request)
            self._hand_out()
        return request

    def give_back(self, worker: WorkerProcess) -> None:
        loan = self._loans[worker]
        loan.runs -= 1
        if loan.runs:
            return
        now, flow_id = time.monotonic(), loan.claim.flow_id
        del self._loans[worker]
        self._lent[flow_id] -= 1
        if self._shared.get(flow_id) is worker:
            del self._shared[flow_id]
        # Only short runs keep the pool from growing, as slow steps gain from more workers.
        if worker.worked < _SHORT_SECONDS and not worker.marked.by and worker.is_usable:
            self._last_short_run = now
        self._idle.append((worker, now))
        self._hand_out()

    @property
    def is_contended(self) -> bool:
        return any(self._waiting.values())

    @property
    def is_starved(self) -> bool:
        firsts = (waiting[0].claim for waiting in self._waiting.values() if waiting)
        return any(claim.alone or not self._slots(claim.depth) for claim in firsts)

    def holders(self) -> Counter[str]:
        return Counter(loan.claim.flow for loan in self._loans.values())

    def suits(self, worker: WorkerProcess, claim: Claim | None) -> bool:
        """Without a claim, this asks for a worker that would suit any flow of the last apply."""
        if not (worker.is_usable and self._codebase.suits(worker.loadout, claim and claim.flow_id)):
            return False
        if claim is None:
            return not worker.marked.by
        return worker.marked.by <= claim.owners and not self._is_stale(worker, claim.flow_id)

    def _is_stale(self, worker: WorkerProcess, flow_id: str) -> bool:
        if loan := self._loans.get(worker):
            # Long cycles can keep it busy, and the flow's other keys must not wait for those.
            few = self._lent[flow_id] < min(self._share, _MOST_RENEWING)
            if loan.claim.shared and not (few and len(self._loans) < self._size):
                return False
        since = self.renewals.fresh_since(flow_id, time.monotonic())
        return worker.flows.get(flow_id, since) < since

    def on_beat(self) -> None:
        now, starved = time.monotonic(), self.is_starved
        for loan in self._loans.values() if starved else ():
            if now - loan.drained_at > _DRAINS_EVERY:
                loan.drained_at = now
        for depth, waiting in self._waiting.items():
            self._waiting[depth] = deque(r for r in waiting if not (r.lent.done() or self._join(r)))
        self._hand_out()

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
            claim = self._unsuited
            spare = any(self.suits(worker, None) for worker, _ in self._idle)
            if claim is None and (spare or len(self._loans) + len(self._idle) >= self._size):
                timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._changed.set)
                await self._changed.wait()
                timer.cancel()
            elif self._loans and not self._idle and self._keeps_up():
                await asyncio.sleep(_WAIT_FOR_RETURN)
            elif loadout := self._codebase.loadout(claim and claim.flow_id):
                await self._add(loadout)
            else:
                await self._codebase.catch_up()

    def _keeps_up(self) -> bool:
        """Tells whether short runs return their workers so often that more would not help."""
        if not self._unsuited and time.monotonic() - self._last_lent < _SPARE_AFTER:
            return True
        if len(self._loans) < _OVERLAPPING_RUNS < sum(map(len, self._waiting.values())):
            return False
        patience = _WAIT_FOR_RETURN * min(len(self._loans), _OVERLAPPING_RUNS)
        return time.monotonic() - self._last_short_run < patience

    async def _add(self, loadout: Loadout) -> None:
        try:
            worker = await WorkerProcess.start(
                loadout, self._warden, self._lock, self._memory_limit
            )
        except OSError as error:
            logger.error("worker_not_started", error=repr(error))
            await asyncio.sleep(1)
            return
        worker.on_untied = self._on_untied
        self._idle.append((worker, time.monotonic()))

    def _slots(self, depth: int) -> int:
        """Flows that may be waiting for this depth do not count, or a full pool would deadlock."""
        loans = [loan.claim for loan in self._loans.values() if loan.claim.depth >= depth]
        return 0 if any(claim.alone for claim in loans) else max(self._size - len(loans), 0)

    def _join(self, request: Request) -> bool:
        claim = request.claim
        worker = self._shared.get(claim.flow_id) if claim.shared else None
        if worker is None or not self.suits(worker, claim):
            return False
        if time.monotonic() - self._loans[worker].drained_at < _DRAINING_SECONDS:
            return False
        self._loans[worker].runs += 1
        request.lent.set_result(worker)
        return True

    def _hand_out(self) -> None:
        self._retire()
        self._unsuited = None
        for depth in sorted(self._waiting, reverse=True):
            self._serve(self._waiting[depth], depth)
        if self._unsuited or not self._idle:
            self._changed.set()

    def _serve(self, waiting: deque[Request], depth: int) -> None:
        passed: list[Request] = []
        # A run with no suitable worker keeps its slot, or other flows could overtake it for ever.
        slots = self._slots(depth) if waiting else 0
        while waiting and (
            waiting[0].lent.done() or (slots and (self._idle or not self._unsuited))
        ):
            claim, since, lent = request = waiting.popleft()
            if lent.done() or self._join(request):
                continue
            if claim.alone and slots < self._size and time.monotonic() - since < _SOLITUDE_SECONDS:
                passed.append(request)
                break
            if self._lent[claim.flow_id] >= self._share:
                passed.append(request)
                continue
            if not self._lend(request):
                self._unsuited = self._unsuited or claim
                passed.append(request)
            slots = 0 if claim.alone else slots - 1
        waiting.extendleft(reversed(passed))

    def _lend(self, request: Request) -> bool:
        claim = request.claim
        # A worker that has run the flow has its modules imported, and one used lately may have.
        known = sorted(self._idle, key=lambda one: claim.flow_id in one[0].flows)
        idle = next((one for one in reversed(known) if self.suits(one[0], claim)), None)
        if idle is None:
            return False
        self._idle.remove(idle)
        worker = idle[0]
        worker.worked, self._last_lent = 0, time.monotonic()
        worker.flows.setdefault(claim.flow_id, time.monotonic())
        self._loans[worker] = _Loan(claim, runs=1)
        self._lent[claim.flow_id] += 1
        request.lent.set_result(worker)
        if claim.shared:
            self._shared[claim.flow_id] = worker
        return True

    def _retire(self) -> None:
        kept: list[tuple[WorkerProcess, float]] = []
        for worker, since in reversed(self._idle):
            # However long it has been idle, one stays for each version of the code and each mark.
            wanted = time.monotonic() - since < _IDLE_SECONDS or not any(
                other.loadout.covers(worker.loadout) and other.marked.by == worker.marked.by
                for other, _ in kept
            )
            useful = worker.is_usable and self._codebase.suits_any(worker.loadout)
            stale = worker.flows and all(self._is_stale(worker, flow) for flow in worker.flows)
            # Keeping one more than can be lent stops flows with different code evicting each other.
            room = not kept or len(kept) + len(self._loans) <= self._size
            if wanted and useful and room and not stale:
                kept.insert(0, (worker, since))
            else:
                worker.kill()
        self._idle = kept
