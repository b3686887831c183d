"""Says where a window reads on, and sorts what was read into its keys."""

from collections.abc import Mapping
from heapq import heappush

from tidegate.basics import ranges
from tidegate.model import keys
from tidegate.model.events import TriggerEvent
from tidegate_runner.engine.bodies import CACHE_BYTES
from tidegate_runner.engine.key import Found, Key
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.window import Window


def unread_singles(window: Window) -> None:
    """Takes back what was read ahead as keys of their own, so that it can be gathered."""
    if any(not keys.is_single(name) for name in window.keys):
        return
    busy = (key.last for key in window.keys.values() if key.busy)
    window.read = max([window.progress.settled, *busy])
    for key in [key for key in window.keys.values() if key.last > window.read]:
        window.bodies.drop(window.keys.pop(key.name).last)


def read_from(window: Window) -> int:
    """Discards are jumped over, unless a key's count would then miss some of them."""
    ahead = ranges.past(window.left, window.read)
    return ahead[0][0] if ahead and not window.keys else window.read


def add(window: Window, found: Found, until: int, now: Moment) -> None:
    joins, grown = window.keyed or _is_one_key(window), set[str]()
    for seq, trigger in found.triggers:
        if seq <= window.read:
            continue
        if not trigger.is_for(window.terms.flow.id):
            window.progress.moved = True
            continue
        name = keys.of(trigger) if joins else ""
        if joins and (key := _key_named(window, name)):
            _append(window, key, seq, trigger, found, now)
        elif not ranges.cover(window.left, seq):
            continue
        elif joins and window.gathering:
            key = window.keys[name] = Key(window, name, seq)
            key.seqs.pop()
            _append(window, key, seq, trigger, found, now)
        else:
            name = name if window.keyed else keys.single(seq)
            window.keys[name] = Key(window, name, seq)
            window.progress.changed.add(name)
            window.bodies.keep(seq, trigger)
            heappush(window.ready, (seq, name))
            continue
        grown.add(key.name)
    window.read = max(window.read, until)
    if window.gathering:
        # Otherwise each append would have to go through all that was read ahead.
        window.progress.settled = window.read
        for name in filter(window.gathering.is_unripe, grown - window.needy - window.blocked):
            window.offer(window.keys[name], now)


def _is_one_key(window: Window) -> bool:
    """A queue without keys is one key for gathering, which may outlast the flow's wish."""
    if (shared := window.keys.get(keys.NONE)) is None:
        return window.gathering is not None
    # A key's range must hold no trigger that has gone by itself.
    is_last = max(window.finished, *(key.last for key in window.keys.values())) <= shared.last
    return is_last and (window.strict or window.gathering is not None)


def _key_named(window: Window, name: str) -> Key | None:
    return window.keys.get(keys.short(name)) or window.keys.get(name)


def _append(
    window: Window, key: Key, seq: int, trigger: TriggerEvent, found: Found, now: Moment
) -> None:
    if key.unknown or len(key.seqs) >= window.room(key):
        key.unknown += 1
        window.lagging.add(key.name)
    else:
        _note(window, key, seq, trigger, found, now)
    key.last = seq
    window.progress.changed.add(key.name)
    if seq not in window.bodies and (key.unknown or not window.gathering):
        window.progress.settled, window.progress.moved = seq, True


def _note(
    window: Window, key: Key, seq: int, trigger: TriggerEvent, found: Found, now: Moment
) -> None:
    key.seqs.append(seq)
    key.known_to = seq
    if gathering := window.gathering:
        if len(key.seqs) == 1:
            gathering.begin(key.name)
        gathering.note(key.name, seq, trigger, found.matches.get(seq, True), now.time)
        most = window.batch_cache if gathering.makes_batches else CACHE_BYTES
        has_room = window.bodies.bytes < most
    else:
        has_room = window.bodies.bytes < CACHE_BYTES or len(key.seqs) == 1
    if has_room and key.name not in window.blocked:
        window.bodies.keep(seq, trigger)


def reread_from(window: Window) -> int:
    return min(window.keys[name].known_to for name in window.needy)


def add_again(window: Window, found: Found, after: int, until: int, now: Moment) -> None:
    """Takes what was passed over before. One read serves every key that has got that far."""

    # Room can grow meanwhile, and a key that has had none for a trigger must take no later one.
    full = set[str]()

    def gains(key: Key) -> bool:
        if len(key.seqs) >= window.room(key):
            full.add(key.name)
        return bool(key.unknown) and after <= key.known_to and key.name not in full

    for seq, trigger in found.triggers:
        key = _key_named(window, keys.of(trigger))
        meant = key and key.known_to < seq <= key.last and trigger.is_for(window.terms.flow.id)
        if key and meant and gains(key):
            _note(window, key, seq, trigger, found, now)
            key.unknown = max(key.unknown - 1, 1) if seq < key.last else 0
    for key in [window.keys[name] for name in window.lagging]:
        if gains(key) and key.known_to < until:
            key.known_to = min(until, key.last)
            key.unknown = key.unknown if until < key.last else 0
        if not key.unknown:
            window.lagging.discard(key.name)
        if key.name in window.needy and (key.seqs or not key.unknown):
            window.needy.discard(key.name)
            window.progress.changed.add(key.name)
            window.offer(key, now)


def fill(window: Window, found: Mapping[int, TriggerEvent | None], now: Moment) -> None:
    """None stands for a trigger that the log no longer has, which can only be dropped."""
    for seq, trigger in found.items():
        if trigger and seq not in window.bodies:
            window.bodies.keep(seq, trigger)
    if gone := [seq for seq, trigger in found.items() if trigger is None]:
        window.follow(window.terms, now, gone)
