"""Lets each key's triggers wait for further ones, for a flow's `debounce` or `batch`.

A key has a pile with a few facts of each of its known triggers. The pile is ripe once it is full,
or the queue has been read up to the time at which its wait ends. Nothing here is stored, since the
triggers' own times give the same again.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from enum import Enum, IntEnum, auto
from heapq import heappop, heappush
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from tidegate.basics import units
from tidegate.basics.statuses import Status
from tidegate.model import keys, outcomes
from tidegate.model.events import Outcome, ParkedBatch, TriggerEvent
from tidegate.project.definitions import MAX_BATCH, Batch, Debounce, longest_wait
from tidegate_runner.engine.moments import NEVER

MAX_BATCH_BYTES = 32 * units.MIB
# A lane knows at most this many triggers of one key, and a flow reads this far ahead in all.
MOST_PER_KEY, MOST_AHEAD = 20_000, 50_000
# A read may bring this many triggers more than were needed.
SLACK = 500
# Each end of a wait costs a read, so those within this time share one.
_GRAIN = 0.02
# The replay of a parked batch waits this long for members that are still being stored.
_REST_SECONDS = 10.0


class Role(Enum):
    GATHERED = auto()
    # It does not match `when`, so it neither fills a batch nor stands in for older triggers.
    FILTERED = auto()
    ALONE = auto()


class Use(IntEnum):
    """Says what a pile's key is doing. Only open piles count toward the limit of reading ahead."""

    OPEN = auto()
    BUSY = auto()
    BLOCKED = auto()


class Arrival(Struct, gc=False):
    seq: int
    size: int
    role: Role
    at: datetime
    # If it may be skipped, this is its outcome, as far as that is known.
    skipped: Outcome | None
    # The replays of a parked batch share a cycle with each other, and with no other trigger.
    parked: ParkedBatch | None


class Pile(list[Arrival]):
    __slots__ = ("bytes", "chosen", "gathered", "looks_at", "ripe", "use")

    def __init__(self) -> None:
        super().__init__()
        self.gathered = self.bytes = 0
        self.ripe, self.use = False, Use.OPEN
        # This tells its entry among the waiting ones from outdated entries.
        self.looks_at = NEVER
        # Older triggers have been skipped for this one, so no newer one may take its place.
        self.chosen: Arrival | None = None


class Gathering:
    def __init__(self, rule: Debounce | Batch, lanes: int, is_kept: Callable[[int], bool]) -> None:
        self._quiet = units.seconds(rule.quiet) if rule.quiet else NEVER
        self._max_wait = longest_wait(rule)
        self._is_kept = is_kept
        self.makes_batches = isinstance(rule, Batch)
        self.size = rule.size if isinstance(rule, Batch) else MOST_PER_KEY
        self._most = keys.share(MOST_AHEAD, lanes, 0)
        self._piles: dict[str, Pile] = {}
        self._counts = dict.fromkeys(Use, 0)
        self._plentiful: set[str] = set()
        # These keys have only a part of a parked batch's replay, so reading must go on for them.
        self._partial: set[str] = set()
        self._waiting: list[tuple[float, str]] = []
        # Every trigger that had come by this time has been read.
        self._horizon = 0.0

    def doubt(self) -> None:
        """Call it when triggers may have come or gone without a signal, and offer each key anew."""
        self._waiting, self._horizon = [], 0
        for pile in self._piles.values():
            pile.ripe, pile.looks_at = False, NEVER
            if pile.chosen and not self._is_kept(pile.chosen.seq):
                pile.chosen = None

    # What is known

    def knows(self, name: str) -> bool:
        return name in self._piles

    def room(self, name: str) -> int:
        """Returns how many of the key's triggers may be known."""
        if self._counts[Use.OPEN] >= self._most + MOST_PER_KEY:
            return SLACK
        pile = self._piles.get(name)
        others = len(pile) - pile.gathered if pile else 0
        return min(2 * self.size + others + SLACK, MOST_PER_KEY)

    def _is_plentiful(self, pile: Pile) -> bool:
        """With a second batch at hand, reading need not go on while the first one runs."""
        return pile.gathered >= 2 * self.size or len(pile) >= MOST_PER_KEY - SLACK

    @property
    def is_at_limit(self) -> bool:
        return self._counts[Use.OPEN] >= self._most + (MAX_BATCH if self._partial else 0)

    def wants_more(self, slots: int) -> bool:
        return (len(self._plentiful) < slots or bool(self._partial)) and not self.is_at_limit

    @property
    def is_costly(self) -> bool:
        """Tells whether another runner would need more than one read to know as much."""
        return self._counts[Use.OPEN] > SLACK

    def mark(self, name: str, use: Use) -> None:
        if (pile := self._piles.get(name)) is not None and pile.use is not use:
            self._counts[pile.use] -= len(pile)
            self._counts[use] += len(pile)
            pile.use = use
            self._weigh(name, pile)

    def _weigh(self, name: str, pile: Pile) -> None:
        if pile.use is not Use.BLOCKED:
            (self._plentiful.add if self._is_plentiful(pile) else self._plentiful.discard)(name)
        elif self._counts[Use.BLOCKED] > self._most:
            # In a long outage memory matters more than reading these again.
            self.drop(name)
        else:
            self._plentiful.discard(name)

    def begin(self, name: str) -> None:
        self.drop(name)
        self._piles[name] = Pile()

    def note(
        self, name: str, seq: int, trigger: TriggerEvent, matches: bool | None, now: datetime
    ) -> None:
        """`matches` is None if only a cycle can tell whether the trigger matches `when`."""
        if (pile := self._piles.get(name)) is None:
            return
        # A replay is older news than it seems, so it must not stand in for another trigger.
        is_replay = trigger.replay_of and not self.makes_batches
        goes_on = trigger.woken_at or (trigger.past and trigger.past.is_its_own)
        apart = matches is None or is_replay or goes_on
        role = Role.ALONE if apart else Role.GATHERED if matches else Role.FILTERED
        may_skip = role is Role.FILTERED or not (self.makes_batches or apart)
        skipped = outcomes.of(seq, trigger, Status.SKIPPED, now, now) if may_skip else None
        # A time in the future is from a wrong clock.
        at = min(trigger.received_at, now)
        parked = None if may_skip else trigger.parked_batch
        pile.append(Arrival(seq, trigger.size, role, at, skipped, parked))
        self._counts[pile.use] += 1
        pile.bytes += trigger.size
        pile.gathered += role is Role.GATHERED
        self._weigh(name, pile)

    def passed(self, name: str) -> None:
        """Takes the key's first trigger off its pile."""
        if pile := self._piles.get(name):
            first, pile.ripe = pile.pop(0), False
            pile.chosen = None if first is pile.chosen else pile.chosen
            self._counts[pile.use] -= 1
            pile.bytes -= first.size
            pile.gathered -= first.role is Role.GATHERED
            self._weigh(name, pile)

    def drop(self, name: str) -> None:
        if (pile := self._piles.pop(name, None)) is not None:
            self._counts[pile.use] -= len(pile)
            self._plentiful.discard(name)
            self._partial.discard(name)

    # Waiting

    def is_unripe(self, name: str) -> bool:
        return name in self._piles and not self._piles[name].ripe

    def ripens(self, name: str, *, has_more: bool) -> bool:
        """If the key must wait yet, `ripened` names it again when its time may have come."""
        pile = self._piles[name]
        due = 0 if has_more or self._is_full(pile) else self._due(pile)
        pile.ripe |= due <= self._horizon
        if self._partial or (pile and pile[0].parked):
            is_partial = not pile.ripe and pile[0].parked
            (self._partial.add if is_partial else self._partial.discard)(name)
        if pile.ripe:
            pile.looks_at = NEVER
        elif due < pile.looks_at:
            pile.looks_at = due
            heappush(self._waiting, (due, name))
        return pile.ripe

    def _is_full(self, pile: Pile) -> bool:
        if self._is_plentiful(pile) or pile.chosen:
            return True
        return self.makes_batches and (
            pile.gathered >= self.size or len(pile) >= MAX_BATCH or pile.bytes >= MAX_BATCH_BYTES
        )

    def _due(self, pile: Pile) -> float:
        if pile[0].role is not Role.GATHERED:
            return 0
        oldest, newest = pile[0].at.timestamp(), self._newest(pile).at.timestamp()
        due = min(oldest + self._max_wait, newest + self._quiet)
        if parked := pile[0].parked:
            is_decided = len(pile) >= parked.count or pile[-1].parked != parked
            due = 0 if is_decided else newest + _REST_SECONDS
        return ceil(due / _GRAIN) * _GRAIN

    def _newest(self, pile: Pile) -> Arrival:
        gathered = (one for one in reversed(pile) if one.role is Role.GATHERED)
        return next((one for one in gathered if self._is_kept(one.seq)), pile[0])

    @property
    def due(self) -> float | None:
        """Gives the wall-clock time at which the next wait may end."""
        while self._waiting:
            due, name = self._waiting[0]
            if name in self._piles and self._piles[name].looks_at == due:
                return due
            heappop(self._waiting)
        return None

    def is_from_wrong_clock(self, due: float, time: float) -> bool:
        return due > time + max(self._max_wait, _REST_SECONDS * self.makes_batches) + 1

    def ripened(self, horizon: float) -> Iterator[str]:
        """Names the keys to offer again, now that the queue has been read up to that time."""
        self._horizon = horizon
        while (due := self.due) is not None and due <= horizon:
            name = heappop(self._waiting)[1]
            self._piles[name].looks_at = NEVER
            yield name

    # Choosing

    def skips(self, name: str, now: datetime) -> list[Outcome]:
        """Returns the outcomes of a ripe key's first triggers, as far as they will not run."""
        pile, skipped = self._piles[name], []
        if not (self.makes_batches or pile.chosen) and pile[0].role is Role.GATHERED:
            pile.chosen = self._newest(pile)
        newest = pile.chosen and pile.chosen.skipped
        superseded = outcomes.SUPERSEDED + newest.id if newest else None
        for arrival in pile:
            reason = outcomes.FILTERED if arrival.role is Role.FILTERED else superseded
            if not (reason and arrival.skipped) or arrival is pile.chosen:
                break
            if self._is_kept(arrival.seq):
                ended = replace(arrival.skipped, started_at=now, finished_at=now, reason=reason)
                skipped.append(ended)
        return skipped

    def members(self, name: str) -> list[int]:
        """Returns the sequences of the triggers that the key's next cycle would get."""
        pile = self._piles[name]
        if pile[0].role is Role.ALONE:
            return [pile[0].seq]
        if not self.makes_batches:
            return [(pile.chosen or self._newest(pile)).seq]
        seqs, room, total = list[int](), self.size, 0
        alone, gathered, parked = Role.ALONE, Role.GATHERED, pile[0].parked
        for one in pile[:MAX_BATCH]:
            total += one.size
            if seqs and (not room or total > MAX_BATCH_BYTES or one.role is alone):
                break
            if seqs and one.parked != parked:
                break
            if self._is_kept(one.seq):
                seqs.append(one.seq)
                room -= one.role is gathered
        return seqs
