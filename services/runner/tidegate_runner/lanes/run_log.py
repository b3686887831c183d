"""Masks a run's output and results, and appends them in pieces that fit one event."""

from functools import partial

import msgspec

from tidegate.basics import wall_clock
from tidegate.basics.units import KIB
from tidegate.model.events import Line, OutputLogged, ResultsStored
from tidegate.model.subjects import Lane
from tidegate.project.secrets import Mask
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_runner.masks import masked
from tidegate_runner.protocol import MAX_LINE, Printed

# JSON spends up to six bytes on a character, and an event may take 1 MiB.
_CHARACTERS_PER_EVENT = 100 * KIB
_LINE_OVERHEAD = 20
_MAX_ERROR = 1000


class RunLog:
    def __init__(self, log: Log, lane: Lane, run_id: str, mask: Mask) -> None:
        self._log = log
        self._lane = lane
        self._run_id = run_id
        self._mask = mask
        self._written = 0
        self.unwritten: list[Line] = []
        self._results: dict[int, str] = {}

    def add(self, printed: Printed, seq: int) -> None:
        text = masked(printed, self._mask)
        self.unwritten.append(Line(printed.time, printed.level, text, seq, printed.step))

    def add_last_words(self, text: str, seq: int) -> None:
        if text:
            cut = len(text) > MAX_LINE
            self.add(Printed(0, wall_clock.now(), "ERROR", text[:MAX_LINE], None, cut), seq)

    def add_own(self, text: str, seq: int) -> None:
        self.unwritten.append(Line(wall_clock.now(), "WARNING", text, seq))

    def add_result(self, result: str, seq: int) -> None:
        if (hidden := self._mask(result)) != result:
            try:
                msgspec.json.decode(hidden, type=msgspec.Raw)
            except ValueError:
                # The secret was a number, or a part of one.
                hidden = msgspec.json.encode(hidden).decode()
        self._results[seq] = hidden

    def error(self, text: str) -> str:
        text = self._mask(text)
        return text if len(text) <= _MAX_ERROR else text[:_MAX_ERROR] + " [cut]"

    async def write(self) -> None:
        while self._results:
            results, characters = dict[int, str](), 0
            while self._results and characters < _CHARACTERS_PER_EVENT:
                seq, result = self._results.popitem()
                results[seq] = result
                characters += len(result.encode()) + _LINE_OVERHEAD
            await self._append(ResultsStored(self._run_id, self._lane.flow, results))
        # Lines that come meanwhile are left, or an endless writer would hold up every outcome.
        until = self._written + len(self.unwritten)
        while self._written < until:
            count = characters = 0
            while count < len(self.unwritten) and characters < _CHARACTERS_PER_EVENT:
                characters += len(self.unwritten[count].message) + _LINE_OVERHEAD
                count += 1
            lines = self.unwritten[:count]
            await self._append(OutputLogged(self._run_id, self._lane.flow, self._written, lines))
            self._written += count
            del self.unwritten[:count]

    async def _append(self, event: OutputLogged | ResultsStored) -> None:
        append = partial(self._log.append, self._lane.output, event)
        await persist("store a step's output", append, holds_triggers=True)
