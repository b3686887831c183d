"""Chooses a lane's next trigger from among its queues, and decides what to read for that."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from tidegate.model import keys
from tidegate.model.catalog import ignores_switch
from tidegate.model.events import TriggerEvent
from tidegate.model.ledger import Ledger
from tidegate_runner.engine import reading
from tidegate_runner.engine.bodies import CACHE_BYTES, Bodies
from tidegate_runner.engine.key import Found, Key
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.orders import Fetch, Read
from tidegate_runner.engine.runs import MAX_CYCLES
from tidegate_runner.engine.terms import Terms
from tidegate_runner.engine.window import KNOWN_PER_KEY, Window

# A lane without a worker reads only this many triggers, since thousands of lanes may wait for one.
_FIRST_READ = 1
_CAUGHT_UP = timedelta(seconds=1)


class Pick(NamedTuple):
    key: Key
    # If a scheduled flow takes from its webhook, this is the tick that lets it.
    tick: Key | None = None


class Queues:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.windows: dict[str, Window] = {}
        self.fed: Window | None = None
        self._own: list[Window] = []
        # These queues may have triggers past what has been read.
        self._unread: set[str] = set()
        self._reading: set[tuple[str, bool]] = set()
        self._fetch: Fetch | None = None
        self._fetching = False
        self._tick: Key | None = None
        self.active = False
        self.reads = 0
        # The last read of the fed queue began at this time.
        self._asked_at: datetime | None = None

    def follow(self, terms: Terms, now: Moment) -> None:
        self._terms, fed = terms, self.fed
        if fed and terms.definition.gathering and not (fed.gathering or self.is_reading):
            reading.unread_singles(fed)
        for window in self.windows.values():
            window.follow(terms, now)
        for queue in self._ledger.keys:
            self._window(queue, now)
        self.fed = self._window(terms.fed, now) if terms.fed else None
        self._unread.update(filter(None, [terms.fed]))
        self._own = []
        if any(queue in self.windows for queue in terms.own):
            self.wake_own(now)

    def _window(self, queue: str, now: Moment) -> Window:
        if queue not in self.windows:
            terms, ledger = self._terms, self._ledger
            read = terms.catalog.read(terms.flow, ledger.head.state, queue)
            finished = ledger.head.state.finished.get(queue, 0)
            self.windows[queue] = Window(queue, read, finished, ledger.keys.get(queue, {}))
            self.windows[queue].follow(terms, now)
        return self.windows[queue]

    def wake(self, queue: str, now: Moment) -> None:
        if queue in self._terms.own:
            self.wake_own(now)
        else:
            self._unread.add(queue)

    def wake_own(self, now: Moment) -> None:
        """A flow's own queues are one key, so its oldest trigger is only known from all of them."""
        self._own = self._own or [self._window(queue, now) for queue in self._terms.own]
        self._unread.update(self._terms.own)

    def pick(self, may_deliver: Callable[[Key], bool]) -> Pick | None:
        """Returns the key whose trigger is the oldest that may start."""
        tick = self._tick
        # A tick stays first while it lasts, even as the flow's other queues are read again.
        own = tick if tick and tick.seqs and self.active else self._own_first()
        if own and (trigger := own.window.bodies.get(own.first)) and drains(trigger):
            if own is not self._tick and self.fed:
                # No signal wakes a scheduled flow for a delivery.
                self._unread.add(self.fed.queue)
            self._tick = own
            return Pick(self._fed_first() or own, own)
        self._tick, fed = None, None if self._terms.definition.schedule else self._fed_first()
        fed = fed if fed and may_deliver(fed) else None
        first = fed if fed and not (own and own.first < fed.first) else own
        return Pick(first) if first else None

    def _fed_first(self) -> Key | None:
        fed = self.fed
        while fed and self.active and (key := fed.top()):
            shares_state = key.name == keys.NONE and self._own_is_busy
            if (key.failure or not self.is_saturated) and not shares_state:
                return key
            fed.set_top_aside()
        return None

    @property
    def _own_is_busy(self) -> bool:
        return any(key.busy for window in self._own for key in window.keys.values())

    def _own_first(self) -> Key | None:
        # Deliveries without a key share their state with the flow's own triggers.
        if self._own and self.fed and (keyless := self.fed.keys.get(keys.NONE)) and keyless.busy:
            return None
        first = None
        for window in self._own:
            if key := next(iter(window.keys.values()), None):
                if key.busy:
                    return None
                if self._is_open(window) and (first is None or key.first < first.first):
                    first = key
            elif self.is_undecided(window):
                return None
        return first.window.top() if first else None

    def _is_open(self, window: Window) -> bool:
        if window is self.fed:
            return self.active and bool(self._tick or not self._terms.definition.schedule)
        return self.active or ignores_switch(window.queue)

    @property
    def is_saturated(self) -> bool:
        return self.fed is not None and self.fed.retrying >= self._terms.most_retrying

    def is_undecided(self, window: Window) -> bool:
        """Tells whether a read may yet bring a trigger that can start."""
        under_way = (window.queue, False) in self._reading or self._may_read(window)
        fetching = self._fetching and window.keys
        return self._is_open(window) and bool(under_way or window.needy or fetching)

    def is_unread(self, window: Window) -> bool:
        return self._may_read(window) and (window.queue, False) not in self._reading

    def _may_read(self, window: Window) -> bool:
        if window.queue not in self._unread or not self._is_open(window):
            return False
        if window is not self.fed:
            return not window.keys
        return not ((window.strict and window.blocked) or self.is_saturated)

    def need(self, key: Key, *, ahead: bool) -> TriggerEvent | None:
        """Returns the key's first trigger, or else has what its next cycle lacks fetched."""
        window = key.window
        trigger = window.bodies.get(key.first)
        if window.gathering and not all(map(window.bodies.__contains__, window.members(key))):
            trigger = None
        if trigger is None and not self._fetching:
            seqs = window.lacking(MAX_CYCLES if ahead else _FIRST_READ)
            self._fetch, self._fetching = Fetch(window.queue, seqs), True
        return trigger

    def ripen(self, now: Moment) -> bool:
        """Ends the waits of gathering that are over, and tells whether there were any."""
        fed, time = self.fed, now.time.timestamp()
        if not (fed and (gathering := fed.gathering) and self._is_open(fed)):
            return False
        if (due := gathering.due) is None:
            return False
        # A short batch is better than full ones that wait unread behind it.
        is_in_the_way = gathering.makes_batches and gathering.is_at_limit and not fed.top()
        stops_reading = due <= time and not gathering.wants_more(self._terms.limit)
        if stops_reading or is_in_the_way or gathering.is_from_wrong_clock(due, time):
            fed.ripen(max(due, time), now)
            return True
        if due <= time and (fed.queue, False) not in self._reading:
            # Only a read can tell that nothing has come, as another runner may have got the signal.
            self._unread.add(fed.queue)
        return False

    def orders(self, wanted: int, now: Moment, *, free: bool) -> Iterator[Read | Fetch]:
        """`wanted` triggers should be at hand. `free` says that one could start now."""
        if fetch := self._fetch:
            self._fetch = None
            yield fetch
        for window in self._own if self._unread else ():
            if self._may_read(window):
                yield from self._read(window, _FIRST_READ)
        if (fed := self.fed) is None or not self._is_open(fed):
            return
        if self._may_read(fed) and (limit := self._to_read(fed, wanted, free=free)):
            self._asked_at = self._asked_at if (fed.queue, False) in self._reading else now.time
            yield from self._read(fed, limit)
        if fed.needy and (fed.queue, True) not in self._reading:
            self._reading.add((fed.queue, True))
            yield Read(fed.queue, reading.reread_from(fed), KNOWN_PER_KEY, again=fed.read)

    def _to_read(self, fed: Window, wanted: int, *, free: bool) -> int:
        if fed.gathering:
            wants = len(fed.needy) < self._terms.limit and fed.gathering.wants_more(
                self._terms.limit
            )
            return KNOWN_PER_KEY if wants else 0
        # A busy key's triggers are at hand for the slot that it has, and for no other.
        at_hand = len(fed.ready) if free else max(len(fed.ready), len(fed.bodies))
        if at_hand >= max(wanted, 1) or (fed.bodies.bytes >= 4 * CACHE_BYTES and fed.ready):
            return 0
        # Passing over triggers is cheaper in large reads.
        return KNOWN_PER_KEY if fed.progress.moved else min(max(wanted, _FIRST_READ), KNOWN_PER_KEY)

    def _read(self, window: Window, limit: int) -> Iterator[Read]:
        if (window.queue, False) not in self._reading:
            self._reading.add((window.queue, False))
            self._unread.discard(window.queue)
            yield Read(window.queue, reading.read_from(window), limit)

    def found(self, read: Read, found: Found, until: int, more: bool, now: Moment) -> None:
        """`until` is the last sequence that was read, and `more` says that others may follow."""
        window = self.windows[read.queue]
        self.reads += 1
        self._reading.discard((read.queue, bool(read.again)))
        if read.again:
            # If the queue ends early, it has lost triggers that had been read before.
            reading.add_again(
                window, found, read.after, until if more else max(until, read.again), now
            )
            return
        reading.add(window, found, until, now)
        if more:
            self._unread.add(read.queue)
        if window.gathering:
            # A cluster says that there is no more only of an empty read, which may never come.
            reached = found.triggers[-1].trigger.received_at if more and found.triggers else None
            if not more and self._asked_at:
                window.ripen(self._asked_at.timestamp(), now)
            elif reached and now.time - reached < _CAUGHT_UP:
                window.ripen(min(reached, now.time).timestamp(), now)

    def fetched(self, fetch: Fetch, found: Mapping[int, TriggerEvent | None], now: Moment) -> None:
        self._fetching = False
        reading.fill(self.windows[fetch.queue], found, now)

    def unload(self) -> None:
        """A lane at rest holds no bodies."""
        for window in self.windows.values():
            window.bodies = Bodies()

    @property
    def is_reading(self) -> bool:
        return bool(self._reading or self._fetching)


def drains(trigger: TriggerEvent) -> bool:
    """Tells whether this is a tick on which the flow takes from its webhook's queue."""
    return trigger.kind == "schedule" and trigger.webhook is not None
