"""Compares what senders were told, what steps saw and what the API says with the promises.

It imports nothing of Tidegate's, so that it cannot share a mistake with it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

RESUME_SECONDS = 15
# The promise says about 100 ms. The rest allows for a dozen processes that share a few cores.
UNRECORDED_SECONDS = 0.5


class Accepted(NamedTuple):
    flow: str
    id: str
    key: int | str | None


class Cycle(NamedTuple):
    flow: str
    id: str
    key: int | str | None
    instant: str | None
    attempt: int
    began: float
    # A cycle that was killed has no end.
    ended: float | None = None
    succeeded: bool = False


class Fault(NamedTuple):
    label: str
    # Only a fault of a runner or of the broker can cut cycles off.
    cuts_cycles: bool
    began: float
    cured: float
    # By this time every key had done new work.
    resumed: float

    @property
    def recovery(self):
        return self.resumed - self.cured


@dataclass
class Evidence:
    # A key has one sender, who waits for each answer, so this is its stored order.
    accepted: list[Accepted]
    cycles: list[Cycle]
    # Each trigger's status by id: from every gateway, and from a projection that was rebuilt.
    statuses: list[dict[str, str]]
    # For each trigger, the times at which the log stored a final outcome.
    outcomes: dict[str, list[float]]
    faults: list[Fault]
    # The files in which the secret's value was found.
    leaks: list[str]

    @property
    def repeats(self):
        """Each pair of a trigger's cycles in which the second is not a retry of the first."""
        return [
            (first, second)
            for cycles in _grouped(self.cycles, lambda cycle: cycle.id)
            for first, second in pairwise(cycles)
            if first.succeeded or first.ended is None or second.attempt <= first.attempt
        ]


def _grouped(cycles, group):
    """Each group's cycles, in the order in which they began."""
    groups = defaultdict(list)
    for cycle in sorted(cycles, key=lambda cycle: cycle.began):
        groups[group(cycle)].append(cycle)
    return groups.values()


def _lost(evidence):
    ran = {cycle.id for cycle in evidence.cycles if cycle.succeeded}
    for trigger in evidence.accepted:
        status = evidence.statuses[0].get(trigger.id)
        if trigger.id not in ran or status != "SUCCESS":
            yield f"{trigger.id} was accepted, is {status}, and ran: {trigger.id in ran}"


def _disordered(evidence):
    """A key may go back to run cycles again, but only a success lets it go on, and by one."""
    counts, place = Counter(), {}
    for trigger in evidence.accepted:
        place[trigger.id] = counts[trigger.flow, trigger.key]
        counts[trigger.flow, trigger.key] += 1
    for cycles in _grouped(evidence.cycles, lambda cycle: (cycle.flow, cycle.key)):
        due = 0
        for cycle in (cycle for cycle in cycles if cycle.id in place):
            if place[cycle.id] > due:
                yield f"{cycle.id} ran as number {place[cycle.id]} of its key when {due} was due"
            due = place[cycle.id] + cycle.succeeded
        for first, second in pairwise(cycles):
            if first.ended and second.began < first.ended:
                yield f"{second.id} began while {first.id} ran"


def _explains(fault, first, second):
    """Whether the fault can have cost the first cycle its outcome, so that the second ran."""
    unrecorded = first.ended is None or first.ended > fault.began - UNRECORDED_SECONDS
    met = first.began < fault.resumed and fault.began < second.began
    return fault.cuts_cycles and unrecorded and met


def _repeated(evidence):
    for trigger_id in {cycle.id for cycle in evidence.cycles} & evidence.statuses[0].keys():
        if (count := len(evidence.outcomes.get(trigger_id, []))) != 1:
            yield f"{trigger_id} has {count} outcomes"
    for cycle in evidence.cycles:
        if any(stored < cycle.began for stored in evidence.outcomes.get(cycle.id, [])):
            yield f"{cycle.id} ran after its outcome was stored"
    for first, second in evidence.repeats:
        if not any(_explains(fault, first, second) for fault in evidence.faults):
            yield f"no fault explains why {first} ran again at {second.began}"


def _fired_twice(evidence):
    triggers = {(cycle.instant, cycle.id) for cycle in evidence.cycles if cycle.instant}
    for instant, count in Counter(instant for instant, _ in triggers).items():
        if count > 1:
            yield f"{instant} started {count} triggers"


def _stuck(evidence):
    for fault in evidence.faults:
        if fault.recovery > RESUME_SECONDS:
            yield f"work resumed {fault.recovery:.1f} s after: {fault.label}"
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


_PROMISES = (_lost, _disordered, _repeated, _fired_twice, _stuck, _disagreeing, _leaked)


def broken(evidence):
    """What is wrong, by the number of the promise in the README."""
    found = {number: list(check(evidence)) for number, check in enumerate(_PROMISES, 1)}
    return {number: faults for number, faults in found.items() if faults}
