"""Keeps the triggers of one queue that a lane has read and not finished, by key.

Memory grows with the unfinished keys, and never with a backlog. A key that waits holds no bodies
and only its first few sequences. The rest is passed over, and read again when the key gets there.
`reading` fills a window, and `progress` says what to store of it.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush, nsmallest
from itertools import chain, islice

from msgspec.structs import replace

from tidegate.basics import ranges
from tidegate.basics.ranges import Range
from tidegate.model import keys
from tidegate.model.events import Failure, Outcome, TriggerEvent, Unfinished
from tidegate_runner.engine.bodies import CACHE_BYTES, Bodies
from tidegate_runner.engine.gathering import MOST_PER_KEY, Gathering, Use
from tidegate_runner.engine.key import Key, Taken, Waiting
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.progress import Progress
from tidegate_runner.engine.terms import Terms

KNOWN_PER_KEY = 500


class Window:
    def __init__(
        self, queue: str, read: int, finished: int, stored: Mapping[str, Unfinished]
    ) -> None:
        self.queue = queue
        self.read = read
        self.finished = finished
        # These ranges are for this flow, and have been neither discarded nor lost.
        self.left: list[Range] = []
        self.keys: dict[str, Key] = {}
        self.bodies = Bodies()
        # These keys are held or wait for a retry. The second set has those that are held.
        self.blocked: set[str] = set()
        self.held: set[str] = set()
        # This counts the keys whose first trigger is between two attempts, or in a later one.
        self.retrying = 0
        # These keys could run, if only their next trigger were known.
        self.needy: set[str] = set()
        # These keys have triggers that were passed over, and must be read again.
        self.lagging: set[str] = set()
        # This heap has the keys that may start, each with its first sequence.
        self.ready: list[tuple[int, str]] = []
        self.aside: list[tuple[int, str]] = []
        self._asleep: list[tuple[float, str]] = []
        self.progress = Progress(self.keys, read)
        self.gathering: Gathering | None = None
        self._gathers_by: object = None
        for name, entry in stored.items():
            self._restore(name, entry)

    def _restore(self, name: str, entry: Unfinished) -> None:
        key = self.keys[name] = Key(self, name, entry.seq)
        if not entry.found:
            key.known_to = key.seqs.pop() - 1
        key.last, key.unknown = entry.last, entry.count - len(key.seqs)
        self._set_failure(key, entry.failure)
        if key.unknown:
            self.lagging.add(name)

    def follow(self, terms: Terms, now: Moment, gone: Sequence[int] = ()) -> None:
        """Sorts every key anew, as discards, activations and requests to retry change them."""
        self.terms = terms
        self.left = ranges.without(self.left, gone) if gone else terms.left(self.queue)
        self._follow_gathering(terms)
        self.keyed = terms.keyed and self.queue == terms.fed
        # In such a queue each trigger is a key of its own, and none passes an earlier one.
        self.strict = self.queue != terms.fed or not (terms.keyed or terms.shared)
        self.read = max(self.read, terms.flow.places.get(self.queue, 0))
        self.ready, self.aside, self._asleep = [], [], []
        self.blocked, self.held, self.needy = set(), set(), set()
        for key in list(self.keys.values()):
            self.offer(key, now)

    def _follow_gathering(self, terms: Terms) -> None:
        rule = terms.definition.gathering if self.queue == terms.fed else None
        if self._gathers_by != (by := rule and (rule, terms.definition.when)):
            self._gathers_by = by
            # A backlog of small bodies is then read only once, however its keys are mixed.
            self.batch_cache = max(16 // terms.lanes, 1) * CACHE_BYTES
            self.gathering = Gathering(rule, terms.lanes, self._is_kept) if rule else None
        elif self.gathering:
            self.gathering.doubt()

    def _is_kept(self, seq: int) -> bool:
        return ranges.cover(self.left, seq)

    def room(self, key: Key) -> int:
        """Returns how many of the key's triggers may be known."""
        if self.gathering is None or key.name in self.blocked:
            return KNOWN_PER_KEY
        return MOST_PER_KEY if key.failure and key.failure.last else self.gathering.room(key.name)

    # Choosing

    def top(self) -> Key | None:
        """Returns the key with the oldest trigger that may start."""
        while self.ready:
            if key := self._if_ready(self.ready[0]):
                earlier = (self.keys[name].first < key.first for name in self.blocked)
                return None if self.strict and any(earlier) else key
            heappop(self.ready)
        return None

    def _if_ready(self, entry: tuple[int, str]) -> Key | None:
        """The heap is not searched when a key changes, so an entry may be outdated."""
        key = self.keys.get(entry[1])
        current = key and not key.busy and key.seqs and key.seqs[0] == entry[0]
        return key if current and not (entry[1] in self.blocked or entry[1] in self.needy) else None

    def set_top_aside(self) -> None:
        self.aside.append(heappop(self.ready))

    def bring_back(self) -> None:
        while self.aside:
            heappush(self.ready, self.aside.pop())

    def lacking(self, most: int) -> list[int]:
        """Returns the sequences of the triggers that are next to run and are not in memory."""
        soon = filter(None, map(self._if_ready, nsmallest(most, self.ready)))
        if self.gathering:
            wanted = chain.from_iterable(map(self.members, soon))
            return list(islice((seq for seq in wanted if seq not in self.bodies), KNOWN_PER_KEY))
        seqs = nsmallest(most, {seq for key in soon for seq in key.seqs[:most]})
        return [seq for seq in seqs if seq not in self.bodies]

    def members(self, key: Key) -> list[int]:
        """Returns the sequences of the triggers that a ready key's next cycle gets."""
        gathering, failure = self.gathering, key.failure
        if gathering and gathering.makes_batches and failure and failure.last:
            same = list(filter(self._is_kept, key.seqs[: bisect_right(key.seqs, failure.last)]))
            return same[: gathering.size] if gathering.size < failure.size else same
        if gathering and gathering.knows(key.name) and not failure:
            return gathering.members(key.name)
        return [key.first]

    def skip(self, key: Key, now: Moment) -> list[Outcome]:
        """Ends those first triggers of a ready key that gathering leaves without a cycle."""
        if key.failure or not (self.gathering and self.gathering.knows(key.name)):
            return []
        if skipped := self.gathering.skips(key.name, now.time):
            for outcome in skipped:
                self.bodies.drop(outcome.seq)
                self.finish(key, outcome.seq)
            self.offer(key, now)
        return skipped

    def take_members(self, key: Key) -> list[Waiting]:
        key.busy, members = True, [Waiting(seq, self.bodies[seq]) for seq in self.members(key)]
        for seq, _ in members:
            self.bodies.drop(seq)
        self._mark(key, Use.BUSY)
        return members

    def take(
        self, first: Key, most: int, fits: Callable[[TriggerEvent], bool], *, any_key: bool
    ) -> list[Taken]:
        """Takes triggers for a worker to run one after the other, oldest first."""
        taken: list[Taken] = []
        following = [(first.seqs[0], 0, first)]
        while len(taken) < most:
            other = self.top() if any_key and taken else None
            if other and not (following and following[0][0] < other.seqs[0]):
                if other.crashes:
                    break
                heappush(following, (other.seqs[0], 0, other))
            if not following:
                break
            seq, index, key = heappop(following)
            trigger = self.bodies.get(seq)
            if trigger is None or not ranges.cover(self.left, seq) or (taken and not fits(trigger)):
                break
            self.bodies.drop(seq)
            key.busy = True
            taken.append(Taken(key, seq, trigger))
            if index + 1 < len(key.seqs):
                heappush(following, (key.seqs[index + 1], index + 1, key))
        return taken

    def give_back(self, taken: Sequence[Taken], ended: int, now: Moment) -> None:
        """Frees the keys of these triggers, of which the first `ended` have had their cycle."""
        for _, seq, trigger in taken[ended:]:
            if seq not in self.bodies:
                self.bodies.keep(seq, trigger)
        for key in {one.key: None for one in taken}:
            key.busy = False
            self.offer(key, now)

    def offer(self, key: Key, now: Moment) -> None:
        """Files a key under what it waits for, or forgets it if it has nothing left."""
        if key.busy:
            return
        self._drop_discarded(key)
        self._mark(key, Use.OPEN)
        if key.seqs and key.failure and key.failure.seq < key.seqs[0]:
            self._pass_failure_on(key, key.failure)
        if key.seqs and not (key.failure and self.terms.waits(key.failure, now)):
            if self.gathering is None or self._is_gathered(key, self.gathering):
                heappush(self.ready, (key.seqs[0], key.name))
        elif key.seqs and key.failure:
            self.blocked.add(key.name)
            self._mark(key, Use.BLOCKED)
            for seq in key.seqs:
                self.bodies.drop(seq)
            if key.failure.retry_at:
                heappush(self._asleep, (key.failure.retry_at.timestamp(), key.name))
            else:
                self.held.add(key.name)
        elif key.unknown:
            self.needy.add(key.name)
        else:
            del self.keys[key.name]
            self.lagging.discard(key.name)
            self.progress.changed.add(key.name)
            self._drop_pile(key)
            if key.failure:
                self._set_failure(key, None)

    def _pass_failure_on(self, key: Key, failure: Failure) -> None:
        """The rest of a batch keeps its attempts and its wait, but a discard frees a held key."""
        is_member = key.seqs[0] <= failure.last
        self._set_failure(key, replace(failure, seq=key.seqs[0], held=False) if is_member else None)
        self.progress.changed.add(key.name)

    def _mark(self, key: Key, use: Use) -> None:
        if self.gathering:
            self.gathering.mark(key.name, use)

    def _drop_pile(self, key: Key) -> None:
        if self.gathering:
            self.gathering.drop(key.name)

    def _is_gathered(self, key: Key, gathering: Gathering) -> bool:
        """Tells whether the key's next cycle need wait for no further trigger, and for no read."""
        if keys.is_single(key.name):
            return True
        if not (key.failure or gathering.knows(key.name)):
            self._forget(key)
        needs_more = key.known_to < key.failure.last if key.failure else True
        if needs_more and key.unknown and len(key.seqs) < self.room(key):
            self.needy.add(key.name)
            return False
        return bool(key.failure) or gathering.ripens(key.name, has_more=key.unknown > 0)

    def _forget(self, key: Key) -> None:
        """Has the key's triggers read again, since gathering needs more than their sequences."""
        for seq in key.seqs:
            self.bodies.drop(seq)
        key.unknown, key.known_to = key.unknown + len(key.seqs), key.seqs[0] - 1
        del key.seqs[:]
        self.lagging.add(key.name)
        self.progress.settled = max(self.progress.settled, key.last)

    def _drop_discarded(self, key: Key) -> None:
        while key.seqs and not ranges.cover(self.left, key.seqs[0]):
            self.drop_first(key)
        if key.unknown and not key.seqs:
            ahead = ranges.past(self.left, key.known_to)
            if not ahead or ahead[0][0] >= key.last:
                key.unknown, self.progress.moved = 0, True
            elif key.unknown == 1:
                self._drop_pile(key)
                key.seqs.append(key.last)
                key.unknown, key.known_to = 0, key.last
                self._drop_discarded(key)

    def drop_first(self, key: Key) -> None:
        self.bodies.drop(key.seqs[0])
        if key.failure and key.seqs[0] >= key.failure.last:
            self._set_failure(key, None)
        self._pass_first(key)
        self.progress.moved = True

    @property
    def wakes_at(self) -> float | None:
        return self._asleep[0][0] if self._asleep else None

    def ripen(self, horizon: float, now: Moment) -> None:
        for name in self.gathering.ripened(horizon) if self.gathering else ():
            if name not in self.needy and name not in self.blocked:
                self.offer(self.keys[name], now)

    def wake(self, now: Moment) -> None:
        while self._asleep:
            key = self.keys[self._asleep[0][1]]
            if key.failure and self.terms.waits(key.failure, now):
                return
            heappop(self._asleep)
            self.blocked.discard(key.name)
            self.offer(key, now)

    # Results

    def finish(self, key: Key, seq: int) -> None:
        """Makes a trigger final. Any that its key has before it have been discarded."""
        while key.seqs[0] < seq:
            self.drop_first(key)
        self.finished = max(self.finished, seq)
        if key.failure:
            self._set_failure(key, None)
        self._pass_first(key)

    def _pass_first(self, key: Key) -> None:
        self.progress.settled = max(self.progress.settled, key.seqs.pop(0))
        self.progress.passed += 1
        self.progress.changed.add(key.name)
        if self.gathering:
            self.gathering.passed(key.name)

    def fail(self, key: Key, failure: Failure) -> None:
        self.progress.settled = max(self.progress.settled, failure.seq)
        self.progress.changed.add(key.name)
        self._set_failure(key, failure)

    def _set_failure(self, key: Key, failure: Failure | None) -> None:
        self.retrying -= bool(key.failure and key.failure.retry_at)
        self.retrying += bool(failure and failure.retry_at)
        key.failure = failure
