"""Keeps one trigger's journal during a cycle: what earlier attempts did, and what this one does."""

import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from msgspec.structs import replace

from tidegate.basics.units import KIB
from tidegate.model import events
from tidegate.steps import journal_entries, once_calls
from tidegate.steps.emits import weight
from tidegate.steps.errors import BadInput, NotKept
from tidegate.steps.journal_entries import Entry
from tidegate.steps.once_calls import OnceCall

MAX_RESULT = 256 * KIB
# A journal travels in one event of 1 MiB, in base64 and beside its trigger's body.
MAX_JOURNAL = 512 * KIB
# Bodies leave this much room, so that the requests after them can still be noted.
_RESERVE = 64 * KIB
_MAX_NAME = 200
# No step's identity starts with a space.
_ONCE = " once "
AT_PAUSE = " pause"


class Storage:
    """Takes a cycle's new entries. This one drops them, as a test needs no more."""

    def add(self, entries: events.Journal) -> None:
        pass

    def is_behind(self) -> bool:
        """Tells whether so much is unstored that nothing more may be done for now."""
        return False

    def wait(self) -> None:
        pass

    async def caught_up(self) -> None:
        pass


class Journal:
    def __init__(
        self,
        entries: events.Journal,
        hidden: Mapping[str, str],
        storage: Storage,
        log: Callable[[str], None],
    ) -> None:
        self.entries = {name: data for name, data in entries.items() if data} if entries else {}
        self.storage = storage
        self._size = sum(map(_weight, self.entries.items())) if entries else 0
        self._hidden = hidden
        self._log = log
        # These are the names that `once` has given out, for steps that may yet run again.
        self.called: list[str] = []
        self._calls: Counter[str] | None = None

    def get(self, name: str) -> tuple[Entry, Any] | None:
        if (data := self.entries.get(name)) is None:
            return None
        try:
            entry, body = journal_entries.unpack(data, self._hidden)
            return entry, journal_entries.result(entry, body)
        except ValueError:
            raise BadInput("its result in the journal held a secret that has changed") from None

    def put(
        self, name: str, result: object, whole: bool = False, **facts: Any
    ) -> tuple[Entry, bytes]:
        """Changes only this copy of the journal. Raises NotKept, with `whole` also for a body."""
        entry, body = journal_entries.of(result)
        entry, before = replace(entry, **facts), self.entries.get(name)
        others = self._size - (_weight((name, before)) if before else 0)
        data = journal_entries.pack(entry, body, self._hidden) if len(body) <= MAX_RESULT else b""
        if body and (not data or others + _weight((name, data)) > MAX_JOURNAL - _RESERVE):
            if whole:
                raise NotKept(f"is too large for the journal: {len(body):,} bytes")
            entry = replace(entry, bodiless=True)
            data = journal_entries.pack(entry, b"", self._hidden)
            self._log(f"A body of {len(body):,} bytes is too large for the journal to keep")
        lengths = map(len, (entry.value, entry.variables, entry.state or b""))
        if (size := max(*lengths, weight(entry.emitted))) > MAX_RESULT:
            raise NotKept(f"is too large: {size:,} bytes of JSON, and the limit is 256 KiB")
        if others + _weight((name, data)) > MAX_JOURNAL:
            raise NotKept("is too large for what is left of the journal's 512 KiB")
        self.entries[name], self._size = data, others + _weight((name, data))
        return entry, data

    def note(self, name: str, result: object, since: int | None = None, **facts: Any) -> Entry:
        """Has it stored too. It replaces the calls of `once` from the number `since` on."""
        with _changing:
            entry, data = self.put(name, result, **facts)
            replaced = {} if since is None else self._forget_calls(since)
        self.storage.add(replaced | {name: data})
        return entry

    def _forget_calls(self, since: int) -> events.Journal:
        """Their step will not run again, so later steps must be numbered as if it had none."""
        names, self.called[since:] = self.called[since:], []
        for name in names:
            assert self._calls
            self._calls[name.rpartition("#")[0]] -= 1
            if data := self.entries.pop(name, None):
                self._size -= _weight((name, data))
        return dict.fromkeys(names, b"")

    def forget_all_calls(self) -> None:
        self.entries = {n: data for n, data in self.entries.items() if not n.startswith(_ONCE)}
        self._size = sum(map(_weight, self.entries.items()))

    def once(self, name: str, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()):
            raise BadInput(f"ctx.once takes a name of 1 to {_MAX_NAME} printable characters first")
        if not callable(function):
            raise BadInput(f'ctx.once("{name}", ...) takes a function, and not its result')
        with _changing:
            self._calls = calls = self._calls or Counter()
            calls[_ONCE + name] += 1
            self.called.append(key := f"{_ONCE}{name}#{calls[_ONCE + name]}")
        call = partial(function, *arguments, **named)
        if found := self.get(key):
            self._log(f"{_shown(key)} was done before; its result comes from the journal")
            return _ready(found[1]) if found[0].awaited or iscoroutinefunction(call) else found[1]
        if iscoroutinefunction(call):
            return self._once_async(key, call, OnceCall())
        self.storage.wait()
        with once_calls.calling(begun := OnceCall()):
            result = call()
        if isinstance(result, Awaitable):
            # The tasks that it has started, as by `gather`, still belong to that call.
            return self._once_async(key, lambda: result, begun)
        return self._note_call(key, result, awaited=False)

    async def _once_async(
        self, key: str, call: Callable[[], Awaitable[Any]], begun: OnceCall
    ) -> Any:
        await self.storage.caught_up()
        with once_calls.calling(begun):
            result = await call()
        return self._note_call(key, result, awaited=True)

    def _note_call(self, key: str, result: object, *, awaited: bool) -> Any:
        """Returns the result as a later attempt will get it, so that the two cannot differ."""
        try:
            entry = self.note(key, result, awaited=awaited)
        except NotKept as error:
            raise BadInput(error.about(f"the result of {_shown(key)}")) from None
        return journal_entries.result(entry, b"") if entry.kind == "json" else result


# A step may call `ctx.once` from several threads.
_changing = threading.Lock()


def _weight(entry: tuple[str, bytes]) -> int:
    return len(entry[0].encode()) + len(entry[1]) + 8


def _shown(key: str) -> str:
    name, _, number = key.removeprefix(_ONCE).rpartition("#")
    return f'ctx.once("{name}")' + ("" if number == "1" else f" number {number}")


async def _ready(result: object) -> object:
    return result
