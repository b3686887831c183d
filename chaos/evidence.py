"""What senders were told, what steps saw, and what the log and the API say after a trial."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

# These steps of each flow come before its last one, which alone fails and is retried.
STEPS_DONE_ONCE = {
    "shipments": ("post", "once", "once again"),
    "parcels": ("weigh", "label"),
    "carts": ("reserve", "decide"),
}
# Each pause of the flow `carts`, with the step that comes before it.
PAUSES = {"paid": "reserve", "nap": "decide"}
# In these flows the noted step is the first too, so its start is the cycle's.
SINGLE_STEP = ("orders", "invoices", "ledger")
TIMED_OUT = "timed out"
# Each cycle of these flows adds one to its key's state and emits the sum, before its last step.
COUNTING = ("counters", "tallies")


class Accepted(NamedTuple):
    flow: str
    id: str
    key: int | str | None


class Cycle(NamedTuple):
    """One execution of a flow's last step."""

    flow: str
    id: str
    key: int | str | None
    instant: str | None
    attempt: int
    began: float
    # A cycle that was killed has no end.
    ended: float | None = None
    succeeded: bool = False


class Effect(NamedTuple):
    """One execution of a step, or of a function given to `ctx.once`, that is to be done once."""

    id: str
    step: str
    began: float
    ended: float | None = None


class Delivery(NamedTuple):
    """One request that could end a wait. It may have been stored even if it got no 200."""

    name: str
    sent: float
    accepted: float | None


class Wait(NamedTuple):
    """An accepted trigger that waits for a delivery, and all that was sent to it."""

    id: str
    timeout: float
    deliveries: list[Delivery]


class Result(NamedTuple):
    """What a step was given as the result of a wait: a delivery's name, or TIMED_OUT."""

    id: str
    value: str
    seen: float


class Count(NamedTuple):
    """One event of the topic `counted`. `id` is its own trigger's, and `cause` the emitter's."""

    id: str
    flow: str
    key: int
    number: int
    cause: str


class Tick(NamedTuple):
    """One event of the schedule, which stands for `count` instants up to this one."""

    instant: float
    count: int
    stored: float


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
    effects: list[Effect] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    # By a trigger's id and a pause's name, the times at which the log stored its start and its end.
    paused: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    woken: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    # The events in the order in which a flow on the topic ran them, and in which a subscriber read.
    heard: list[Count] = field(default_factory=list)
    published: list[Count] = field(default_factory=list)
    # By flow and key, the state that the API gives at the end.
    states: dict[tuple[str, int], dict] = field(default_factory=dict)
    ticks: list[Tick] = field(default_factory=list)

    @property
    def leads(self):
        """For each cycle, how long its key's oldest unstored outcome had waited when it began."""
        found = []
        single = (cycle for cycle in self.cycles if cycle.flow in SINGLE_STEP)
        last_began = {cycle.id: cycle.began for cycle in sorted(self.cycles, key=lambda c: c.began)}
        for cycles in grouped(single, lambda cycle: (cycle.flow, cycle.key)):
            unstored = []
            for cycle in cycles:
                unstored = [(ended, stored) for ended, stored in unstored if stored > cycle.began]
                found.append((cycle.began - unstored[0][0] if unstored else 0, cycle))
                if cycle.succeeded and cycle.began == last_began[cycle.id]:
                    unstored += [
                        (cycle.ended, when) for when in self.outcomes.get(cycle.id, [])[:1]
                    ]
        return found

    @property
    def repeats(self):
        """Each pair of a trigger's cycles in which the second is not a retry of the first."""
        return [
            (first, second)
            for cycles in grouped(self.cycles, lambda cycle: cycle.id)
            for first, second in pairwise(cycles)
            if first.succeeded or first.ended is None or second.attempt <= first.attempt
        ]

    @property
    def repeated_effects(self):
        groups = grouped(self.effects, lambda effect: (effect.id, effect.step))
        return [pair for effects in groups for pair in pairwise(effects)]


def grouped(executions, group):
    """Each group's cycles or effects, in the order in which they began."""
    groups = defaultdict(list)
    for execution in sorted(executions, key=lambda execution: execution.began):
        groups[group(execution)].append(execution)
    return groups.values()
