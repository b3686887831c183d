"""Reads what the steps write down, while the trial goes on."""

import json
import time

from chaos.evidence import COUNTING, Count, Cycle, Effect, Result

GIVE_UP_SECONDS = 60


class Notes:
    def __init__(self, path, load):
        path.touch()
        self.cycles, self.effects, self.results, self.heard = {}, {}, [], []
        self._path, self._read, self._load = path, 0, load

    def catch_up(self):
        with self._path.open("rb") as file:
            file.seek(self._read)
            whole = file.read().rpartition(b"\n")[0]
        self._read += len(whole) + bool(whole)
        fresh = {Cycle: [], Effect: [], Result: [], Count: []}
        kinds = {kind.__name__: kind for kind in fresh}
        for name, *fields in map(json.loads, whole.splitlines()):
            fresh[kinds[name]].append(kinds[name](*fields))
        # The note of an end replaces that of the start.
        self.cycles |= {(cycle.id, cycle.began): cycle for cycle in fresh[Cycle]}
        self.effects |= {effect[:3]: effect for effect in fresh[Effect]}
        self.results += fresh[Result]
        self.heard += fresh[Count]
        return fresh[Cycle]

    @property
    def counted(self):
        return [cycle for cycle in self.cycles.values() if cycle.flow in COUNTING]

    def unheard(self):
        """Counts the events that are on their way, which no flow's backlog shows."""
        self.catch_up()
        return len({cycle.id for cycle in self.counted} - {count.cause for count in self.heard})

    def until_all_work(self):
        """Waits until every key but the held one has run again, and gives those that have not."""
        began, idle = time.time(), self._load.moving_keys | {("ticks", None)}
        while idle and time.time() - began < GIVE_UP_SECONDS:
            time.sleep(0.05)
            idle -= {(cycle.flow, cycle.key) for cycle in self.catch_up() if cycle.began > began}
        return idle
