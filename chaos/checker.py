"""Compares what senders were told, what steps saw and what the API says with the promises.

It imports nothing of Tidegate's, so that it cannot share a mistake with it.
"""

from collections import Counter
from itertools import pairwise

from chaos import count_checks, pause_checks
from chaos.evidence import STEPS_DONE_ONCE, grouped

RESUME_SECONDS = 15
# The promise says about 100 ms. The rest allows for a dozen processes that share a few cores.
UNRECORDED_SECONDS = 0.5
# All but one cycle in a thousand must keep to this, which leaves time for a step to reach its note.
LEAD_SECONDS = 0.15
# A busy scheduler may merge so many instants of one second.
_MERGED_TICKS = 3


def _lost(evidence):
    ran = {cycle.id for cycle in evidence.cycles if cycle.succeeded}
    for trigger in evidence.accepted:
        status = evidence.statuses[0].get(trigger.id)
        if trigger.id not in ran or status != "SUCCESS":
            yield f"{trigger.id} was accepted, is {status}, and ran: {trigger.id in ran}"


def _disordered(evidence):
    """A key may go back to run cycles again, but only a success lets it go on, and by one."""
    counts, place = Counter(), {}
    # A trigger that pauses lets later ones go ahead.
    pausing = {wait.id for wait in evidence.waits}
    for trigger in (trigger for trigger in evidence.accepted if trigger.id not in pausing):
        place[trigger.id] = counts[trigger.flow, trigger.key]
        counts[trigger.flow, trigger.key] += 1
    for cycles in grouped(evidence.cycles, lambda cycle: (cycle.flow, cycle.key)):
        due = 0
        for cycle in (cycle for cycle in cycles if cycle.id in place):
            if place[cycle.id] > due:
                yield f"{cycle.id} ran as number {place[cycle.id]} of its key when {due} was due"
            due = place[cycle.id] + cycle.succeeded
        for first, second in pairwise(cycles):
            if first.ended and second.began < first.ended:
                yield f"{second.id} began while {first.id} ran"


def _explains(fault, first, second):
    """Whether the fault can have cost the first execution its record, so that the second ran."""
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
    for first, second in (*evidence.repeats, *evidence.repeated_effects):
        if not any(_explains(fault, first, second) for fault in evidence.faults):
            between = [f for f in evidence.faults if first.began < f.began < second.began]
            yield f"{first} ran again at {second.began}, and none of these explains it: {between}"


def ran_ahead(evidence):
    """A crash at that moment would have repeated more than about 100 ms, had one come."""
    leads = evidence.leads
    late = [(lead, cycle) for lead, cycle in leads if lead > LEAD_SECONDS]
    for lead, cycle in late if len(late) > len(leads) / 1000 else ():
        yield f"{cycle.id} began while an outcome of its key had waited {lead:.3f} s to be stored"


def _never_fired(evidence):
    for before, tick in pairwise(evidence.ticks):
        near = (f.began < tick.stored and before.instant < f.resumed for f in evidence.faults)
        if (lost := round(tick.instant - before.instant) - tick.count) > 0:
            yield f"{lost} instants before {tick} neither fired nor were counted"
        elif tick.count > _MERGED_TICKS and not any(near):
            yield f"{tick} stands for instants that were missed without a fault"
    for tick in evidence.ticks:
        if tick.stored < tick.instant - 1:
            yield f"{tick} fired early"


def _left_out(evidence):
    """A step would be left out if it were taken from the journal of another trigger."""
    done = {(effect.id, effect.step) for effect in evidence.effects if effect.ended}
    for flow, trigger_id in {(c.flow, c.id) for c in evidence.cycles}:
        for step in STEPS_DONE_ONCE.get(flow, ()):
            if (trigger_id, step) not in done:
                yield f"{trigger_id} went on without its step {step}"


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
        if status in ("SCHEDULED", "QUEUED", "RUNNING"):
            yield f"{trigger_id} is still {status}"


def _disagreeing(evidence):
    first, *others = evidence.statuses
    for other in others:
        for trigger_id in {trigger_id for trigger_id, _ in first.items() ^ other.items()}:
            yield f"{trigger_id} is {first.get(trigger_id)} and {other.get(trigger_id)}"


def _leaked(evidence):
    return (f"the secret is in {place}" for place in evidence.leaks)


_PROMISES = {
    1: [_lost],
    2: [_disordered],
    3: [_repeated, ran_ahead, _left_out, *pause_checks.ALL],
    4: [_fired_twice, _never_fired],
    5: [_stuck],
    6: [_disagreeing],
    7: [_leaked],
    8: count_checks.ALL,
}


def broken(evidence, without=()):
    """What is wrong, by the number of the promise in the README. `without` names checks to skip."""
    found = {
        number: [fault for check in checks if check not in without for fault in check(evidence)]
        for number, checks in _PROMISES.items()
    }
    return {number: faults for number, faults in found.items() if faults}
