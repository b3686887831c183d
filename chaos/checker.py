"""Compares what senders were told, what steps saw and what the API says with the promises.

It imports nothing of Tidegate's, so that it cannot share a mistake with it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

RESUME_SECONDS = 15


class Accepted(NamedTuple):
    flow: str
    id: str
    key: int | None


class Cycle(NamedTuple):
    flow: str
    id: str
    key: int | None
    instant: str | None
    began: float
    ended: float


@dataclass
class Evidence:
    # A key has one sender, who waits for each answer, so this is its stored order.
    accepted: list[Accepted]
    cycles: list[Cycle]
    # Each trigger's status by id: from every gateway, and from a projection that was rebuilt.
    statuses: list[dict[str, str]]
    # How many final outcomes the log holds for each trigger.
    outcomes: Counter
    # For each fault: seconds from its end until every lane had done new work.
    recoveries: list[tuple[str, float]]
    # The files in which the secret's value was found.
    leaks: list[str]

    @property
    def reruns(self):
        return len(self.cycles) - len({cycle.id for cycle in self.cycles})


def _lost(evidence):
    ran = {cycle.id for cycle in evidence.cycles}
    for trigger in evidence.accepted:
        status = evidence.statuses[0].get(trigger.id)
        if trigger.id not in ran or status != "SUCCESS":
            yield f"{trigger.id} was accepted, is {status}, and ran: {trigger.id in ran}"


def _disordered(evidence):
    """A lane may go back to run cycles again, but never passes one over."""
    counts, place = Counter(), {}
    for trigger in evidence.accepted:
        place[trigger.id] = counts[trigger.flow, trigger.key]
        counts[trigger.flow, trigger.key] += 1
    lines = defaultdict(list)
    for cycle in sorted(evidence.cycles, key=lambda cycle: cycle.began):
        lines[cycle.flow, cycle.key].append(cycle)
    for cycles in lines.values():
        places = [(-1, None), *((place[c.id], c.id) for c in cycles if c.id in place)]
        for (before, _), (after, trigger_id) in pairwise(places):
            if after > before + 1:
                yield f"{trigger_id} ran as number {after} of its key, right after {before}"
        for first, second in pairwise(cycles):
            if second.began < first.ended:
                yield f"{second.id} began while {first.id} ran"


def _recorded_twice(evidence):
    for trigger_id in {cycle.id for cycle in evidence.cycles} & evidence.statuses[0].keys():
        if (count := evidence.outcomes[trigger_id]) != 1:
            yield f"{trigger_id} has {count} outcomes"


def _fired_twice(evidence):
    triggers = {(cycle.instant, cycle.id) for cycle in evidence.cycles if cycle.instant}
    for instant, count in Counter(instant for instant, _ in triggers).items():
        if count > 1:
            yield f"{instant} started {count} triggers"


def _stuck(evidence):
    for fault, seconds in evidence.recoveries:
        if seconds > RESUME_SECONDS:
            yield f"work resumed {seconds:.1f} s after: {fault}"
    for trigger_id, status in evidence.statuses[0].items():
        if status in ("QUEUED", "RUNNING"):
            yield f"{trigger_id} is still {status}"


def _disagreeing(evidence):
    first, *others = evidence.statuses
    for other in others:
        for trigger_id in {trigger_id for trigger_id, _ in first.items() ^ other.items()}:
            yield f"{trigger_id} is {first.get(trigger_id)} and {other.get(trigger_id)}"


def _leaked(evidence):
    return (f"the secret is in {place}" for place in evidence.leaks)


_PROMISES = (_lost, _disordered, _recorded_twice, _fired_twice, _stuck, _disagreeing, _leaked)


def broken(evidence):
    """What is wrong, by the number of the promise in the README."""
    found = {number: list(check(evidence)) for number, check in enumerate(_PROMISES, 1)}
    return {number: faults for number, faults in found.items() if faults}
