"""A lane's engine with a log, workers and a clock that are all simulated, beside a simple model.

The model knows only which triggers arrived, and what each cycle did. It is checked whenever a
cycle starts and whenever something is stored. A seed decides in which order things happen.
"""

import itertools
import random
from collections import Counter
from datetime import timedelta

from msgspec.structs import replace

from tests.harness.contexts import NOON
from tidegate.basics import ranges
from tidegate.model import cloudevents, events, keys, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.catalog_fold import evolve
from tidegate.model.ledger import Ledger
from tidegate.model.subjects import Lane
from tidegate.project.definitions import Flow, General, Plan, Webhook
from tidegate_runner.engine import orders, takeover
from tidegate_runner.engine.consequences import Report
from tidegate_runner.engine.engine import Engine, Outlook
from tidegate_runner.engine.key import Found, Waiting
from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.engine.runs import Cause
from tidegate_runner.protocol import Ended

LANE = Lane("orders", "f1")
QUEUE, MANUAL, TICKS = (
    subjects.webhook_queue("w1"),
    subjects.manual_queue("f1"),
    subjects.tick_queue("f1"),
)
ALWAYS = 10**6


class Busy:
    """A strand in a worker."""

    def __init__(self, strand):
        self.strand, self.ended, self.began = strand, 0, False
        self.taken = strand.taken if strand.halted_at is None else strand.taken[:1]
        self.halted = self.interrupted = False

    @property
    def seq(self):
        return self.taken[self.ended].seq

    @property
    def seqs(self):
        return [member.seq for member in self.strand.batch] or [self.seq]


class World:
    def __init__(self, seed=0, keyed=True, **flow):
        self.random, self.clock, self.ids = random.Random(seed), 0.0, itertools.count()
        self.latencies = (0.0005, 0.002, 0.01)
        self.keyed, self.catalog = keyed, Catalog()
        self.triggers, self.key_of, self.failures_left, self.seconds = {}, {}, {}, {}
        self.log, self.parked, self.alarms = [], [], []
        # The model: what is final in the log, what has ended since, and each start of a cycle.
        self.final, self.ended, self.starts = {}, set(), []
        self.confirmed_discards, self.discards = set(), {}
        # These do not match `when`. Each cycle's members are listed, and the batch of each trigger.
        self.unwanted, self.cycles, self.batch_of = set(), [], {}
        # An edit of `batch` can split one that has failed.
        self.may_split = False
        self.engine, self.reads, self.append_seconds = None, 0, None
        # These checks take time in the square of the triggers.
        self.checks_ledger = self.checks_order = True
        # The runner's other lanes wait for workers, the plan is used up, or permits are scarce.
        self.contended = self.used_up = self.throttled = False
        self.define(**flow)
        self.start_runner()

    @property
    def now(self):
        return Moment(NOON + timedelta(seconds=self.clock), self.clock)

    @property
    def flow(self):
        return self.catalog.flows["orders"]

    @property
    def state(self):
        return self.log[-1].state if self.log else events.LaneState()

    def stored(self, kind):
        return [event for event in self.log if isinstance(event, kind)]

    # What senders and operators do

    def change(self, event):
        self.catalog = evolve(self.catalog, event, self.catalog.revision + 1)
        if self.engine:
            self.engine.follow(self.catalog, self.now)
            self.engine.queues.wake(MANUAL, self.now)

    def define(self, **changes):
        old = self.catalog.flows.get("orders")
        flow = replace(old.definition if old else Flow([], webhook="orders"), **changes)
        hook = Webhook(key="json:key" if self.keyed else None)
        webhooks = {"orders": events.AppliedWebhook("w1", "orders", "orders", hook)}
        flows = {"orders": events.AppliedFlow("f1", "orders", flow)}
        self.change(events.DefinitionsChanged("file", webhooks=webhooks, flows=flows))
        self.ordered = getattr(self, "ordered", True) and (self.keyed or not flow.concurrency)

    def send(
        self, key=None, fails=0, seconds=0.001, queue=QUEUE, short=False, wanted=True, **fields
    ):
        seq = 2 * len(self.triggers) + 2
        self.unwanted.update(() if wanted else [seq])
        if self.keyed and key is not None and queue == QUEUE:
            head, tail = keys.hashed(str(key))
            fields |= {"key": head, "key_tail": "" if short else tail}
        kind = {QUEUE: "webhook", MANUAL: "manual", TICKS: "schedule"}[queue]
        trigger = events.TriggerReceived(f"t{seq}", kind, self.now.time, 0, **fields)
        self.triggers[seq] = (queue, trigger)
        self.key_of[seq] = (key if self.keyed else None) if queue == QUEUE else "own"
        self.failures_left[seq], self.seconds[seq] = fails, seconds
        self.engine.queues.wake(queue, self.now)
        return seq

    def tick(self):
        return self.send(
            queue=TICKS, webhook="orders", due_at=self.now.time, sets_last_runtime=True
        )

    def discard(self, seq):
        drop = events.Discard(self.triggers[seq][0], seq - 1, seq, "orders", "f1")
        self.change(events.TriggersDiscarded([drop]))
        self.discards.setdefault(seq, self.catalog.revision)

    def activate(self):
        self.change(events.FlowActivated("orders", "f1", self.now.time))

    def deactivate(self):
        self.change(events.FlowDeactivated("orders", "f1", "by hand", self.now.time))

    def retry(self, seq):
        self.change(events.RetryRequested("orders", "f1", f"t{seq}", seq))

    def cancel(self, seq):
        for run in list(self.engine.runs.values()):
            self.engine.cancel(run.id, f"t{seq}", self.now)

    def use_up_plan(self):
        general = General(plan="small", plans={"small": Plan(monthly_runs=5)})
        self.change(events.DefinitionsChanged("api", general=general))
        self.used_up = True

    # The runner's own troubles

    def crowd(self):
        self.contended = self.throttled = not self.contended
        self.engine.yield_workers(self.now)

    def lose_lease(self):
        self.engine.cut_off(Cause.LEASE_LOST, self.now)

    def kill_workers(self):
        for busy in list(self.busy.values()):
            del self.busy[busy.strand]
            ended = Ended(0, self.now.time, self.now.time, error="died")
            self.engine.report(Report(busy.strand, ended, True, Cause.WORKER_DIED, True))

    def load(self):
        ledger, head = Ledger(LANE), Ledger(LANE)
        if self.log:
            head.evolve(len(self.log), self.log[-1])
            after = len(self.log) if head.head.base is None else head.head.base
            for seq, event in enumerate(self.log[after:], after + 1):
                ledger.evolve(seq, event)
        ledger.head = head.head
        return ledger

    def start_runner(self):
        """Whatever the last runner had not stored is lost."""
        self.agenda, self.busy, self.ended, self.failed, ledger = [], {}, set(), [], self.load()
        self.engine = engine = Engine(
            ledger, self.catalog, "r", self.now, lambda: f"r{next(self.ids)}", self.random.random
        )
        runs = [[self.log[seq - 1] for seq in seqs] for seqs in ledger.runs.values()]
        for read in takeover.reads(engine, runs, self.now):
            self._read(read._replace(limit=7))
        found = [{seq: self.triggers[seq][1] for seq in run[-1].running} for run in runs]
        abandoned = [takeover.Abandoned(*one, ()) for one in zip(runs, found, strict=True)]
        takeover.adopt(engine, abandoned, Cause.RUNNER_DIED, self.now)
        engine.queues.wake(QUEUE, self.now)
        engine.queues.wake(MANUAL, self.now)

    # Time

    def run(self, seconds):
        end = self.clock + seconds
        for _ in range(2_000_000):
            for order in self.engine.decide(self.now, Outlook(contended=self.contended)):
                self._carry_out(order)
            if self.engine.is_at_rest:
                self.engine.queues.unload()
            wait = self.engine.wait(self.now)
            timer = self.clock + max(wait, 0) + 1e-4 if wait < NEVER else NEVER
            self.agenda.sort(key=lambda item: item[0])
            soonest = min(timer, self.agenda[0][0] if self.agenda else NEVER)
            if soonest > end:
                self.clock = end
                return
            self.clock = max(self.clock, soonest)
            while self.agenda and self.agenda[0][0] <= self.clock:
                self.agenda.pop(0)[1]()
        raise AssertionError("the engine spins")

    def _maybe(self):
        return self.random.random() < 0.7

    def _later(self, act, seconds=None):
        seconds = self.random.choice(self.latencies) if seconds is None else seconds
        self.agenda.append((self.clock + seconds, act))

    def _carry_out(self, order):
        engine = self.engine
        match order:
            case orders.Read():
                self._later(lambda: self._read(order))
            case orders.Fetch():
                found = {seq: self.triggers[seq][1] for seq in order.seqs}
                self._later(lambda: engine.queues.fetched(order, found, self.now))
            case orders.Borrow(run=run) if (
                run.counted and self.used_up and self.random.random() < 0.7
            ):
                self._later(lambda: engine.admission.over_limit(run, self.now))
            case orders.Borrow(run=run):
                self._later(lambda: run.id in engine.runs and engine.admission.lent(run, self.now))
            case orders.AskPermit(waiting=waiting):
                wait = 0.02 if self.throttled and not self._maybe() else None
                self._later(lambda: engine.admission.permitted(waiting.seq, wait, self.now))
            case orders.Append() if order.plan and self.used_up:
                self._later(lambda: engine.refused(self.now))
            case orders.Append():
                self._later(lambda: self._store(order), self.append_seconds)
            case orders.Raise():
                self.alarms += order.alarms
                self._later(lambda: engine.recorder.raised(order, order.alarms, self.now))
            case orders.Start():
                for strand in order.strands:
                    self.busy[strand] = Busy(strand)
                    self._begin(self.busy[strand])
            case orders.Halt() if order.strand in self.busy:
                self.busy[order.strand].halted = True
            case orders.Interrupt() if busy := self.busy.get(order.strand):
                busy.halted = busy.interrupted = True
                self._later(lambda ended=busy.ended: self._end(busy, ended))

    def _read(self, read):
        seqs = [s for s, (queue, _) in self.triggers.items() if queue == read.queue]
        seqs = [seq for seq in seqs if seq > read.after]
        found = [Waiting(seq, self.triggers[seq][1]) for seq in seqs[: read.limit]]
        self.reads += len(found)
        until = found[-1].seq if found else read.after
        matches = dict.fromkeys(self.unwanted, False)
        self.engine.queues.found(
            read, Found(found, matches), until, len(seqs) > len(found), self.now
        )

    # Cycles, and what the model asks of each start

    def _begin(self, busy):
        # A failure can be final too, which the run knows before the log does.
        self.ended.update(o.seq for run in self.failed for o in run.outcomes if o.status.final)
        self.failed = [run for run in self.failed if run.id in self.engine.runs]
        seq, seqs = busy.seq, busy.seqs
        others = [other.seq for other in self.busy.values() if other is not busy]
        # A debounced trigger starts as soon as the older ones are skipped, before that is stored.
        skips = [self.engine.recorder._skips.values(), self._skips_in_flight()]
        self.ended.update(o.seq for skipped in itertools.chain(*skips) for o in skipped)
        assert not any(s in self.final or s in self.ended for s in seqs), "it has run already"
        assert not self.confirmed_discards.intersection(seqs), "its discard was confirmed"
        assert seq not in others
        if self.checks_order and (self.ordered or self.key_of[seq] == "own"):
            key, done = self.key_of[seq], {*self.final, *self.ended, *self.discards, *seqs}
            assert key not in [self.key_of[other] for other in others], "its key is busy"
            earlier = [s for s in range(2, seqs[-1], 2) if self.key_of[s] == key and s not in done]
            assert not [s for s in earlier if self.triggers[s][0] != TICKS], "out of order"
        if busy.strand.batch and not self.may_split:
            left = [s for s in self.batch_of.get(seq, seqs) if s not in self.final]
            assert set(left) - set(self.discards) <= set(seqs) <= set(left), "other members"
            self.batch_of |= dict.fromkeys(seqs, seqs)
        self.cycles.append(seqs)
        self.starts.append((seq, self.clock, len(others) + 1))
        self._later(lambda ended=busy.ended: self._end(busy, ended), self.seconds[seq])

    def _skips_in_flight(self):
        flying = self.engine.recorder.in_flight
        return (
            [
                e.triggers
                for e in flying.events
                if hasattr(e, "triggers") and not hasattr(e, "run_id")
            ]
            if flying
            else []
        )

    def _end(self, busy, number):
        if self.busy.get(busy.strand) is not busy or busy.ended != number:
            return
        seqs, at = busy.seqs, self.now.time
        fails = any(self.failures_left[seq] > 0 for seq in seqs) and not busy.interrupted
        for seq in seqs:
            self.failures_left[seq] -= fails
        ended = Ended(0, at, at, error="boom" if fails else None, interrupted=busy.interrupted)
        ended.steps = [1234.56] * len(self.flow.definition.steps)
        ended.left_out = [place for place, seq in enumerate(seqs) if seq in self.unwanted]
        self.engine.report(Report(busy.strand, ended))
        busy.ended += 1
        if not (fails or busy.interrupted):
            self.ended.update(seqs)
        else:
            self.failed.append(busy.strand.run)
        if fails or busy.halted or busy.ended == len(busy.taken):
            del self.busy[busy.strand]
            self.engine.report(Report(busy.strand, over=True))
        else:
            self._begin(busy)

    # The log, and what the model asks of each append

    def _store(self, append):
        assert len(append.events) + len(append.copies) <= 1000
        for event in append.events:
            document = cloudevents.encode(event, "runner")
            assert len(document) < 2**20
            self.log.append(cloudevents.decode(document))
            for outcome in getattr(event, "triggers", [])[getattr(event, "reported", 0) :]:
                assert outcome.seq not in self.final, "an outcome is recorded twice"
                if outcome.status.final:
                    self.final[outcome.seq] = outcome
        self.parked += append.copies
        self.engine.stored(len(self.log), self.now)
        in_progress = {seq for busy in self.busy.values() for seq in busy.seqs}
        for run in self.engine.runs.values():
            in_progress.update(run.running if run.opened else ())
        for seq, revision in self.discards.items():
            if revision <= self.state.revision and seq not in in_progress:
                self.confirmed_discards.add(seq)
        if self.checks_ledger:
            self.check_ledger()

    def check_ledger(self):
        ledger, live = self.load(), self.engine.recorder.ledger
        assert (ledger.alarms, ledger.runs) == (live.alarms, live.runs)
        assert bool(ledger.runs) == bool(ledger.head.owner) or (ledger.head.owner and ledger.size)
        counted = Counter()
        for seq, (queue, trigger) in self.triggers.items():
            table, key = ledger.keys.get(queue, {}), keys.of(trigger)
            assert table == live.keys.get(queue, {})
            read = self.catalog.read(self.flow, self.state, queue)
            unfinished = seq > read or keys.is_unfinished(table, seq, key)
            if queue != TICKS and seq not in self.discards:
                assert unfinished == (seq not in self.final), f"the ledger is wrong about {seq}"
            assert not (unfinished and seq <= self.state.places.get(queue, 0))
            counted[queue] += unfinished and seq <= read
        for queue, table in ledger.keys.items():
            assert sum(entry.count for entry in table.values()) == counted[queue]

    def waiting(self):
        kept = {queue: self.catalog.kept(queue, "f1") for queue in (QUEUE, MANUAL)}
        left = ((s, q) for s, (q, _) in self.triggers.items() if q in kept and s not in self.final)
        return [seq for seq, queue in left if ranges.cover(kept[queue], seq)]

    def started(self):
        return [seq for seq, *_ in self.starts]
