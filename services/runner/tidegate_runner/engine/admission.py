"""Decides which cycles start, in which run, and when a run takes no more."""

from collections.abc import Callable

from tidegate.basics.statuses import Status
from tidegate.basics.units import MIB
from tidegate.model import outcomes, subjects
from tidegate.model.events import TriggerEvent
from tidegate_runner.engine import verdicts
from tidegate_runner.engine.key import Key, Taken, Waiting
from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.engine.orders import AskPermit, Borrow, GiveBack, Order
from tidegate_runner.engine.queues import Pick, Queues
from tidegate_runner.engine.recorder import Recorder
from tidegate_runner.engine.runs import (
    MAX_CYCLES,
    MOST_MEMBERS,
    OPEN_SECONDS,
    Manner,
    Phase,
    Run,
    Strand,
)
from tidegate_runner.engine.terms import Terms
from tidegate_runner.engine.window import Window

# A lane starts no further cycle while those in progress have this many bytes of bodies.
_MOST_BYTES = 256 * MIB
_MOST_ALARMS = 10_000
# A lane looks again this often while the plan's limit holds its deliveries up.
_LOOK_AGAIN_SECONDS = 2.0


class Admission:
    def __init__(
        self, queues: Queues, recorder: Recorder, orders: list[Order], new_id: Callable[[], str]
    ) -> None:
        self._queues = queues
        self._recorder = recorder
        self._orders = orders
        self._new_id = new_id
        self.runs: dict[str, Run] = {}
        # Only this run takes further triggers.
        self.filling: Run | None = None
        # These runs have strands that have yet to be sent to their worker.
        self.unsent: dict[Run, list[Strand]] = {}
        self.in_progress = 0
        self._bytes = 0
        # After a takeover this many cycles are recorded before they start, to tell which one kills.
        self.careful = 0
        self._suspects: Run | None = None
        self._permit: int | None = None
        self._asking = False
        self._throttled_until = self._over_limit_until = 0.0
        self._idle_since = NEVER
        self._last_end = -NEVER
        self._reads_when_lent = 0

    def follow(self, terms: Terms) -> None:
        self.terms = terms
        self._throttled_until = self._over_limit_until = 0

    def admit(self, now: Moment) -> None:
        fed = self._queues.fed
        if fed and fed.aside and not (self._suspects or self._queues.is_saturated):
            fed.bring_back()
        if self.filling and self.filling.phase is Phase.WANTED:
            return
        while self._may_start(now) and (pick := self._pick(now)):
            key, run = pick.key, self.filling
            if (trigger := self._queues.need(key, ahead=bool(self.runs))) is None:
                return
            manner = verdicts.manner(key, self.terms)
            if not (run and _takes(run, manner, pick, trigger)):
                self.close(now, cut_short=bool(run and run.manner != manner))
                return self._open(manner, pick, trigger, now)
            if not (run.manner.shared or run.strands or run.outcomes or self._has_read(run, now)):
                return
            if not self._has_permit(Waiting(key.first, trigger)):
                return
            self._add_strand(run, key, now)

    def queue_unread(self, now: Moment) -> None:
        """Asks for a worker before it reads, since much more will have come once it gets one."""
        fed, terms = self._queues.fed, self.terms
        if self.runs or not fed or fed.keys or terms.plan or terms.definition.schedule:
            return
        if self._queues.is_unread(fed) and self._may_start(now):
            manner = Manner(fed.queue, terms.shared)
            run = Run(self._new_id(), terms, manner, None, None, MAX_CYCLES, False, now.time)
            self.filling = self.runs[run.id] = run
            self._orders.append(Borrow(run))

    def _has_read(self, run: Run, now: Moment) -> bool:
        """A lane reads little until it has a worker, and one strand is cheaper than two."""
        window = self._queues.windows[run.manner.queue]
        if max(len(window.ready), len(window.bodies)) >= run.room:
            return True
        done = self._queues.reads > self._reads_when_lent or not self._queues.is_undecided(window)
        return done or now.clock >= self._idle_since + OPEN_SECONDS

    def _may_start(self, now: Moment) -> bool:
        room = self.in_progress < self.terms.limit and self._bytes < _MOST_BYTES
        if not room or now.clock < self._throttled_until or self._recorder.is_behind(now):
            return False
        return len(self._recorder.ledger.alarms) < _MOST_ALARMS

    def _pick(self, now: Moment) -> Pick | None:
        def may_deliver(key: Key) -> bool:
            return now.clock >= self._over_limit_until or self._is_prepaid(key)

        while not self._recorder.is_full and (pick := self._queues.pick(may_deliver)):
            key, tick = pick
            own = tick or (key if key.window is not self._queues.fed else None)
            if tick and any(run.tick and run is not self.filling for run in self.runs.values()):
                return None
            if own and self._skips(own, pick, now):
                continue
            if key is tick:
                return None
            if key.window.gathering and (skipped := key.window.skip(key, now)):
                self._recorder.skipped(key.window.queue, self.terms.fed_by, skipped, now)
                continue
            if key.crashes < 2 or self._suspects in (None, self.filling):
                return pick
            if own or key.window.strict:
                return None
            key.window.set_top_aside()
        return None

    def _skips(self, own: Key, pick: Pick, now: Moment) -> bool:
        """Passes a tick that is outdated, or that finds nothing to take from its webhook."""
        trigger, fed = own.window.bodies.get(own.first), self._queues.fed
        if trigger is None or (self.filling and self.filling.tick):
            return False
        reason, ran = self.terms.outdated(trigger), pick.tick and self._recorder.state.tick_cycles
        waits = fed and (fed.wakes_at or self._queues.is_undecided(fed))
        if not (reason or (pick.tick and (self.tick_room <= 0 or (pick.key is own and not waits)))):
            return False
        at = now.time
        skipped = outcomes.of(own.first, trigger, Status.SKIPPED, at, at, reason=reason)
        listed = [skipped] if reason and not ran else []
        self._recorder.skipped(own.window.queue, ("schedule", None), listed, now)
        self.pass_tick(own, now)
        return True

    @property
    def tick_room(self) -> int:
        return self.terms.definition.max_cycles - self._recorder.state.tick_cycles

    def pass_tick(self, tick: Key, now: Moment) -> None:
        self._recorder.change(tick_cycles=0)
        if tick.seqs:
            tick.window.drop_first(tick)
            tick.window.offer(tick, now)
        self._queues.wake_own(now)

    def _is_prepaid(self, key: Key) -> bool:
        """A plan counts no retry, no end of a pause, and nothing that Tidegate has cut off."""
        before, trigger = key.failure, key.window.bodies.get(key.first)
        again = (
            bool(before.retry_at or before.crashes)
            if before
            else bool(trigger and trigger.woken_at)
        )
        return again or self._recorder.state.prepaid == key.first

    def _open(self, manner: Manner, pick: Pick, trigger: TriggerEvent, now: Moment) -> None:
        key, tick = pick
        if self.runs and (tick or not manner.shared or (manner.suspects and self._suspects)):
            return
        room = MAX_CYCLES if key.window is self._queues.fed else 1
        if tick:
            trigger, room = tick.window.bodies[tick.first], self.tick_room
        counted = self.terms.plan is not None and not self._is_prepaid(tick or key)
        room = min(room, manner.suspects or room)
        run = Run(self._new_id(), self.terms, manner, trigger, tick, room, counted, now.time)
        self.filling = self.runs[run.id] = run
        self._suspects = run if manner.suspects else self._suspects
        self._orders.append(Borrow(run))

    def lent(self, run: Run, now: Moment) -> None:
        run.phase, run.started_at = Phase.LENT, now.time
        # Only a busy lane waits for further triggers, and not while a sender waits for its end.
        busy = len(self.runs) > 1 or now.clock - self._last_end < OPEN_SECONDS
        awaited = run.trigger and run.trigger.reply_to
        if busy and run.room > 1 and not (run.tick or run.manner.suspects or awaited):
            run.lingers_until = now.clock + OPEN_SECONDS
        self._idle_since, self._reads_when_lent = now.clock, self._queues.reads

    def over_limit(self, run: Run, now: Moment) -> None:
        """Makes a delivery wait. Any other trigger gets a run that ends ERROR_SKIP."""
        if run.id not in self.runs:
            return
        self.forget(run, now)
        pick = self._queues.pick(lambda _: False)
        own = pick and (pick.tick or pick.key)
        if not own or own.window.bodies.get(own.first) != run.trigger:
            self._over_limit_until = now.clock + _LOOK_AGAIN_SECONDS
            return
        manner = Manner(own.window.queue, shared=False)
        run = Run(run.id, run.terms, manner, run.trigger, None, 1, False, now.time, Phase.LENT)
        run.over_limit, self.filling, self.runs[run.id] = True, run, run
        self._add_strand(run, own, now)

    def _has_permit(self, waiting: Waiting) -> bool:
        if self.terms.definition.throttle is None or self._permit == waiting.seq:
            self._permit = None
            return True
        if not self._asking:
            self._asking = True
            self._orders.append(AskPermit(waiting))
        return False

    def permitted(self, seq: int, wait: float | None, now: Moment) -> None:
        """With `wait`, there is no permit, and the lane asks again after so many seconds."""
        self._asking, self._idle_since = False, now.clock
        self._permit = seq if wait is None else None
        if wait is not None:
            self._throttled_until = now.clock + wait
            self.close(now, cut_short=True)

    def _add_strand(self, run: Run, key: Key, now: Moment) -> None:
        window, shared = key.window, run.manner.shared
        # A key gets several cycles at once only while that keeps no other key from a slot.
        crowded = shared and len(window.ready) > self.terms.limit - self.in_progress
        single = crowded or self.careful or key.crashes or self.terms.definition.throttle
        if window.gathering:
            members = window.take_members(key)
            taken = [Taken(key, *members[0])]
            batch = members if window.gathering.makes_batches else []
        else:
            most, batch = 1 if single else run.room, []
            taken = window.take(key, most, run.fits, any_key=not shared)
        self.add(strand := Strand(run, taken, batch))
        self.unsent.setdefault(run, []).append(strand)
        if run.phase is Phase.OPEN:
            self._recorder.announce(run, now, at_once=self.announces_first(run))
        run.room, run.members = run.room - len(taken), run.members + len(batch)
        if run.room <= 0 or run.members >= MOST_MEMBERS:
            self.close(now, cut_short=run.manner.suspects > 0 or run.room > 0)

    def announces_first(self, run: Run) -> bool:
        """A batch is recorded before it starts, so that it has the same members after a crash."""
        return self.careful > 0 or run.terms.definition.batch is not None

    def add(self, strand: Strand) -> None:
        strand.run.strands[strand] = None
        self.in_progress += 1
        self._bytes += strand.size

    def release(self, strand: Strand, now: Moment) -> None:
        run, first = strand.run, strand.taken[0]
        del run.strands[strand]
        self.in_progress -= 1
        self._bytes -= strand.size
        self._idle_since = now.clock
        first.key.window.give_back(strand.taken, strand.ended, now)
        if not _is_fed(first.key.window):
            self._queues.wake_own(now)
        if strand.ended < len(strand.taken):
            run.cut_short = True
            if run is self.filling:
                self.close(now)
        if run.phase is Phase.OPEN:
            self._recorder.announce(run, now, at_once=False)

    def close_if_idle(self, now: Moment, *, contended: bool) -> None:
        run = self.filling
        if run is None or run.strands or run.phase is Phase.WANTED or self._asking:
            return
        undecided = self._queues.is_undecided(self._queues.windows[run.manner.queue])
        yields = contended and run.outcomes
        if undecided and not yields and now.clock < self._idle_since + OPEN_SECONDS:
            return
        if contended or now.clock >= run.lingers_until or run.phase is Phase.LENT:
            self.close(now, cut_short=undecided or not self._may_start(now))

    def close(self, now: Moment, *, cut_short: bool = False) -> None:
        """Lets the run that is filling take no more."""
        run = self.filling
        if run is None:
            return
        self.filling, run.closed, run.lingers_until = None, True, 0
        run.cut_short |= cut_short
        if run.phase is Phase.OPEN and run.is_over:
            self._recorder.announce(run, now, at_once=False)
        elif run.is_over:
            self.forget(run, now)

    def forget(self, run: Run, now: Moment) -> None:
        """Drops a run that has been recorded as finished, or that never started."""
        self.unsent.pop(run, None)
        self.filling = None if run is self.filling else self.filling
        self._suspects = None if run is self._suspects else self._suspects
        for strand in list(run.strands):
            self.release(strand, now)
        del self.runs[run.id]
        self._last_end = now.clock if run.phase is Phase.OPEN else self._last_end
        self._orders.append(GiveBack(run))

    def wakes_at(self, now: Moment) -> float:
        times: tuple[float, ...] = (self._throttled_until, self._over_limit_until)
        if (run := self.filling) and not run.strands and run.phase is not Phase.WANTED:
            times += (run.lingers_until, self._idle_since + OPEN_SECONDS)
        soonest = NEVER
        for time in times:
            soonest = time if now.clock < time < soonest else soonest
        return soonest


def _takes(run: Run, manner: Manner, pick: Pick, trigger: TriggerEvent) -> bool:
    if run.manner != manner or run.tick is not pick.tick:
        return False
    if not (run.strands or run.outcomes):
        # What a run is told, and whether a plan counts it, can depend on its first trigger.
        plain = _is_fed(pick.key.window) and (run.counted or not run.terms.plan)
        return bool(run.tick) or plain or trigger == run.trigger
    return run.fits(trigger)


def _is_fed(window: Window) -> bool:
    return subjects.queue_kind(window.queue) == "webhook"
