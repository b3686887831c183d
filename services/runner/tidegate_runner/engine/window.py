"""Keeps the triggers of one queue that a lane has read and not finished, by key.

Memory grows with the unfinished keys, and never with a backlog. A key that waits holds no bodies
and only its first few sequences. The rest is passed over, and read again when the key gets there.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush, nsmallest
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import replace

from tidegate.basics import ranges
from tidegate.basics.ranges import Range
from tidegate.basics.units import KIB, MIB
from tidegate.model import keys
from tidegate.model.events import Failure, Outcome, TriggerEvent, Unfinished
from tidegate_runner.engine.gathering import MOST_PER_KEY, Gathering, Use
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.terms import Terms

KNOWN_PER_KEY = 500
# Past this many bytes, only the first trigger of a key is kept in memory.
CACHE_BYTES = 8 * MIB
_OVERHEAD = KIB
_FEW_KEYS = 1000


class Waiting(NamedTuple):
    seq: int
    trigger: TriggerEvent


class Found(NamedTuple):
    triggers: Sequence[Waiting]
    # A flow that gathers is told here which do not match its `when`, or None if that is unknown.
    matches: Mapping[int, bool | None] = {}


class Key:
    __slots__ = ("busy", "failure", "known_to", "last", "name", "seqs", "unknown", "window")

    def __init__(self, window: "Window", name: str, seq: int) -> None:
        self.window = window
        self.name = name
        # These are its first unfinished triggers. `unknown` more lie past `known_to`, up to `last`.
        self.seqs = array("q", (seq,))
        self.unknown = 0
        self.known_to = self.last = seq
        self.failure: Failure | None = None
        # This is true while a worker has some of its triggers.
        self.busy = False

    @property
    def first(self) -> int:
        return self.seqs[0] if self.seqs else self.known_to + 1

    @property
    def crashes(self) -> int:
        return self.failure.crashes if self.failure else 0

    def journal_of(self, seq: int) -> int:
        """Returns the sequence under which a trigger's journal is kept."""
        failure = self.failure
        return failure.origin if failure and failure.origin and failure.seq == seq else seq


class Taken(NamedTuple):
    key: Key
    seq: int
    trigger: TriggerEvent


class Window:
    def __init__(
        self, queue: str, read: int, finished: int, stored: Mapping[str, Unfinished]
    ) -> None:
        self.queue = queue
        self.read = read
        # Only this much of `read` is stored, so that triggers read ahead need no entries.
        self._settled = read
        self.finished = finished
        # This many triggers have been passed since the place was last worked out.
        self._place = self._passed_since = 0
        # These ranges are for this flow, and have been neither discarded nor lost.
        self.left: list[Range] = []
        self.keys: dict[str, Key] = {}
        self.bodies: dict[int, TriggerEvent] = {}
        self.bytes = 0
        # These keys are held or wait for a retry. The second set has those that are held.
        self.blocked: set[str] = set()
        self.held: set[str] = set()
        # This counts the keys whose first trigger is between two attempts, or in a later one.
        self.retrying = 0
        # These keys could run, if only their next trigger were known.
        self.needy: set[str] = set()
        # This is set when triggers were passed without an outcome, which is also worth storing.
        self.moved = False
        self._lagging: set[str] = set()
        self._ready: list[tuple[int, str]] = []
        self.aside: list[tuple[int, str]] = []
        self._asleep: list[tuple[float, str]] = []
        self._changed: set[str] = set()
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
            self._lagging.add(name)

    def follow(self, terms: Terms, now: Moment, gone: Sequence[int] = ()) -> None:
        """Sorts every key anew, as discards, activations and requests to retry change them."""
        self._terms = terms
        self.left = ranges.without(self.left, gone) if gone else terms.left(self.queue)
        self._follow_gathering(terms)
        self._keyed = terms.keyed and self.queue == terms.fed
        # In such a queue each trigger is a key of its own, and none passes an earlier one.
        self.strict = self.queue != terms.fed or not (terms.keyed or terms.shared)
        self.read = max(self.read, terms.flow.places.get(self.queue, 0))
        self._ready, self.aside, self._asleep = [], [], []
        self.blocked, self.held, self.needy = set(), set(), set()
        for key in list(self.keys.values()):
            self.offer(key, now)

    def _follow_gathering(self, terms: Terms) -> None:
        rule = terms.definition.gathering if self.queue == terms.fed else None
        if self._gathers_by != (by := rule and (rule, terms.definition.when)):
            self._gathers_by = by
            # A backlog of small bodies is then read only once, however its keys are mixed.
            self._batch_cache = max(16 // terms.lanes, 1) * CACHE_BYTES
            self.gathering = Gathering(rule, terms.lanes, self._is_kept) if rule else None
        elif self.gathering:
            self.gathering.doubt()

    def _is_kept(self, seq: int) -> bool:
        return ranges.cover(self.left, seq)

    def unread_singles(self) -> None:
        """Takes back what was read ahead as keys of their own, so that it can be gathered."""
        if any(not keys.is_single(name) for name in self.keys):
            return
        self.read = max([self._settled, *(key.last for key in self.keys.values() if key.busy)])
        for key in [key for key in self.keys.values() if key.last > self.read]:
            self._uncache(self.keys.pop(key.name).last)

    # Reading

    @property
    def read_from(self) -> int:
        """Discards are jumped over, unless a key's count would then miss some of them."""
        ahead = ranges.past(self.left, self.read)
        return ahead[0][0] if ahead and not self.keys else self.read

    def add(self, found: Found, until: int, now: Moment) -> None:
        joins, grown = self._keyed or self._is_one_key(), set[str]()
        for seq, trigger in found.triggers:
            if seq <= self.read:
                continue
            if not trigger.is_for(self._terms.flow.id):
                self.moved = True
                continue
            name = keys.of(trigger) if joins else ""
            if joins and (key := self._key_named(name)):
                self._append(key, seq, trigger, found, now)
            elif not ranges.cover(self.left, seq):
                continue
            elif joins and self.gathering:
                key = self.keys[name] = Key(self, name, seq)
                key.seqs.pop()
                self._append(key, seq, trigger, found, now)
            else:
                name = name if self._keyed else keys.single(seq)
                self.keys[name] = Key(self, name, seq)
                self._changed.add(name)
                self._cache(seq, trigger)
                heappush(self._ready, (seq, name))
                continue
            grown.add(key.name)
        self.read = max(self.read, until)
        if self.gathering:
            # Else each append would have to go through all that was read ahead.
            self._settled = self.read
            for name in filter(self.gathering.is_unripe, grown - self.needy - self.blocked):
                self.offer(self.keys[name], now)

    def _is_one_key(self) -> bool:
        """A queue without keys is one key for gathering, which may outlast the flow's wish."""
        if (shared := self.keys.get(keys.NONE)) is None:
            return self.gathering is not None
        # A key's range must hold no trigger that has gone by itself.
        is_last = max(self.finished, *(key.last for key in self.keys.values())) <= shared.last
        return is_last and (self.strict or self.gathering is not None)

    def _key_named(self, name: str) -> Key | None:
        return self.keys.get(keys.short(name)) or self.keys.get(name)

    def _room(self, key: Key) -> int:
        """Returns how many of the key's triggers may be known."""
        if self.gathering is None or key.name in self.blocked:
            return KNOWN_PER_KEY
        return MOST_PER_KEY if key.failure and key.failure.last else self.gathering.room(key.name)

    def _append(self, key: Key, seq: int, trigger: TriggerEvent, found: Found, now: Moment) -> None:
        if key.unknown or len(key.seqs) >= self._room(key):
            key.unknown += 1
            self._lagging.add(key.name)
        else:
            self._note(key, seq, trigger, found, now)
        key.last = seq
        self._changed.add(key.name)
        if seq not in self.bodies and (key.unknown or not self.gathering):
            self._settled, self.moved = seq, True

    def _note(self, key: Key, seq: int, trigger: TriggerEvent, found: Found, now: Moment) -> None:
        key.seqs.append(seq)
        key.known_to = seq
        if gathering := self.gathering:
            if len(key.seqs) == 1:
                gathering.begin(key.name)
            gathering.note(key.name, seq, trigger, found.matches.get(seq, True), now.time)
            has_room = self.bytes < (self._batch_cache if gathering.makes_batches else CACHE_BYTES)
        else:
            has_room = self.bytes < CACHE_BYTES or len(key.seqs) == 1
        if has_room and key.name not in self.blocked:
            self._cache(seq, trigger)

    @property
    def reread_from(self) -> int:
        return min(self.keys[name].known_to for name in self.needy)

    def add_again(self, found: Found, after: int, until: int, now: Moment) -> None:
        """Takes what was passed over before. One read serves every key that has got that far."""

        # Room can grow meanwhile, and a key that has had none for a trigger must take no later one.
        full = set[str]()

        def gains(key: Key) -> bool:
            if len(key.seqs) >= self._room(key):
                full.add(key.name)
            return bool(key.unknown) and after <= key.known_to and key.name not in full

        for seq, trigger in found.triggers:
            key = self._key_named(keys.of(trigger))
            meant = key and key.known_to < seq <= key.last and trigger.is_for(self._terms.flow.id)
            if key and meant and gains(key):
                self._note(key, seq, trigger, found, now)
                key.unknown = max(key.unknown - 1, 1) if seq < key.last else 0
        for key in [self.keys[name] for name in self._lagging]:
            if gains(key) and key.known_to < until:
                key.known_to = min(until, key.last)
                key.unknown = key.unknown if until < key.last else 0
            if not key.unknown:
                self._lagging.discard(key.name)
            if key.name in self.needy and (key.seqs or not key.unknown):
                self.needy.discard(key.name)
                self._changed.add(key.name)
                self.offer(key, now)

    def lacking(self, most: int) -> list[int]:
        """Returns the sequences of the triggers that are next to run and are not in memory."""
        soon = filter(None, map(self._if_ready, nsmallest(most, self._ready)))
        if self.gathering:
            wanted = chain.from_iterable(map(self.members, soon))
            return list(islice((seq for seq in wanted if seq not in self.bodies), KNOWN_PER_KEY))
        seqs = nsmallest(most, {seq for key in soon for seq in key.seqs[:most]})
        return [seq for seq in seqs if seq not in self.bodies]

    def fill(self, found: Mapping[int, TriggerEvent | None], now: Moment) -> None:
        """None stands for a trigger that the log no longer has, which can only be dropped."""
        for seq, trigger in found.items():
            if trigger and seq not in self.bodies:
                self._cache(seq, trigger)
        if gone := [seq for seq, trigger in found.items() if trigger is None]:
            self.follow(self._terms, now, gone)

    def _cache(self, seq: int, trigger: TriggerEvent) -> None:
        self.bodies[seq] = trigger
        self.bytes += len(trigger.body) + _OVERHEAD

    def _uncache(self, seq: int) -> TriggerEvent | None:
        if trigger := self.bodies.pop(seq, None):
            self.bytes -= len(trigger.body) + _OVERHEAD
        return trigger

    def unload(self) -> None:
        self.bodies, self.bytes = {}, 0

    # Choosing

    @property
    def ready(self) -> int:
        return len(self._ready)

    def top(self) -> Key | None:
        """Returns the key with the oldest trigger that may start."""
        while self._ready:
            if key := self._if_ready(self._ready[0]):
                earlier = (self.keys[name].first < key.first for name in self.blocked)
                return None if self.strict and any(earlier) else key
            heappop(self._ready)
        return None

    def _if_ready(self, entry: tuple[int, str]) -> Key | None:
        """The heap is not searched when a key changes, so an entry may be outdated."""
        key = self.keys.get(entry[1])
        current = key and not key.busy and key.seqs and key.seqs[0] == entry[0]
        return key if current and not (entry[1] in self.blocked or entry[1] in self.needy) else None

    def set_top_aside(self) -> None:
        self.aside.append(heappop(self._ready))

    def bring_back(self) -> None:
        while self.aside:
            heappush(self._ready, self.aside.pop())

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
                self._uncache(outcome.seq)
                self.finish(key, outcome.seq)
            self.offer(key, now)
        return skipped

    def take_members(self, key: Key) -> list[Waiting]:
        key.busy, members = True, [Waiting(seq, self.bodies[seq]) for seq in self.members(key)]
        for seq, _ in members:
            self._uncache(seq)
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
            self._uncache(seq)
            key.busy = True
            taken.append(Taken(key, seq, trigger))
            if index + 1 < len(key.seqs):
                heappush(following, (key.seqs[index + 1], index + 1, key))
        return taken

    def give_back(self, taken: Sequence[Taken], ended: int, now: Moment) -> None:
        """Frees the keys of these triggers, of which the first `ended` have had their cycle."""
        for _, seq, trigger in taken[ended:]:
            if seq not in self.bodies:
                self._cache(seq, trigger)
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
        if key.seqs and not (key.failure and self._terms.waits(key.failure, now)):
            if self.gathering is None or self._is_gathered(key, self.gathering):
                heappush(self._ready, (key.seqs[0], key.name))
        elif key.seqs and key.failure:
            self.blocked.add(key.name)
            self._mark(key, Use.BLOCKED)
            for seq in key.seqs:
                self._uncache(seq)
            if key.failure.retry_at:
                heappush(self._asleep, (key.failure.retry_at.timestamp(), key.name))
            else:
                self.held.add(key.name)
        elif key.unknown:
            self.needy.add(key.name)
        else:
            del self.keys[key.name]
            self._lagging.discard(key.name)
            self._changed.add(key.name)
            self._drop_pile(key)
            if key.failure:
                self._set_failure(key, None)

    def _pass_failure_on(self, key: Key, failure: Failure) -> None:
        """The rest of a batch keeps its attempts and its wait, but a discard frees a held key."""
        is_member = key.seqs[0] <= failure.last
        self._set_failure(key, replace(failure, seq=key.seqs[0], held=False) if is_member else None)
        self._changed.add(key.name)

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
        if needs_more and key.unknown and len(key.seqs) < self._room(key):
            self.needy.add(key.name)
            return False
        return bool(key.failure) or gathering.ripens(key.name, has_more=key.unknown > 0)

    def _forget(self, key: Key) -> None:
        """Has the key's triggers read again, since gathering needs more than their sequences."""
        for seq in key.seqs:
            self._uncache(seq)
        key.unknown, key.known_to = key.unknown + len(key.seqs), key.seqs[0] - 1
        del key.seqs[:]
        self._lagging.add(key.name)
        self._settled = max(self._settled, key.last)

    def _drop_discarded(self, key: Key) -> None:
        while key.seqs and not ranges.cover(self.left, key.seqs[0]):
            self.drop_first(key)
        if key.unknown and not key.seqs:
            ahead = ranges.past(self.left, key.known_to)
            if not ahead or ahead[0][0] >= key.last:
                key.unknown, self.moved = 0, True
            elif key.unknown == 1:
                self._drop_pile(key)
                key.seqs.append(key.last)
                key.unknown, key.known_to = 0, key.last
                self._drop_discarded(key)

    def drop_first(self, key: Key) -> None:
        self._uncache(key.seqs[0])
        if key.failure and key.seqs[0] >= key.failure.last:
            self._set_failure(key, None)
        self._pass_first(key)
        self.moved = True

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
            if key.failure and self._terms.waits(key.failure, now):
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
        self._settled = max(self._settled, key.seqs.pop(0))
        self._passed_since += 1
        self._changed.add(key.name)
        if self.gathering:
            self.gathering.passed(key.name)

    def fail(self, key: Key, failure: Failure) -> None:
        self._settled = max(self._settled, failure.seq)
        self._changed.add(key.name)
        self._set_failure(key, failure)

    def _set_failure(self, key: Key, failure: Failure | None) -> None:
        self.retrying -= bool(key.failure and key.failure.retry_at)
        self.retrying += bool(failure and failure.retry_at)
        key.failure = failure

    # Storing

    def positions(self) -> tuple[int, int]:
        """Returns the place and the `read` to store."""
        # An earlier place is true as well, so among many keys it is not worked out each time.
        if not self._place or len(self.keys) <= _FEW_KEYS + 10 * self._passed_since:
            firsts = (key.first for key in self.keys.values() if key.seqs or key.unknown)
            self._place, self._passed_since = min(firsts, default=self.read + 1) - 1, 0
            self._settled = max(self._settled, self._place)
        return self._place, self._settled

    def changes(self, stored: Mapping[str, Unfinished]) -> dict[str, Unfinished | None]:
        """Returns what makes the stored table true up to the `read` of `positions`."""
        changed, self._changed, self.moved = self._changed, set(), False
        entries = ((name, self._entry(self.keys.get(name))) for name in changed)
        return {name: entry for name, entry in entries if entry != stored.get(name)}

    def _entry(self, key: Key | None) -> Unfinished | None:
        if key is None or not (key.seqs or key.unknown):
            return None
        if key.last <= self._settled:
            count = len(key.seqs) + key.unknown
            return Unfinished(key.first, key.last, count, key.failure, bool(key.seqs))
        # Its entry will change again as `read` moves on.
        self._changed.add(key.name)
        count = bisect_right(key.seqs, self._settled)
        return Unfinished(key.first, key.seqs[count - 1], count, key.failure) if count else None
