"""Checks that a counter, kept in the state and emitted by each cycle, has no gap and no repeat."""

from collections import defaultdict
from itertools import zip_longest

from chaos.evidence import COUNTING, grouped


def _committed(evidence):
    """By flow and key, the triggers that have committed, in their order.

    A request that got no answer may have been stored, so the senders do not know them all.
    """
    counting = (cycle for cycle in evidence.cycles if cycle.flow in COUNTING)
    return {
        (cycles[0].flow, cycles[0].key): [
            trigger_id
            for trigger_id in dict.fromkeys(cycle.id for cycle in cycles)
            if evidence.statuses[0].get(trigger_id) == "SUCCESS"
        ]
        for cycles in grouped(counting, lambda cycle: (cycle.flow, cycle.key))
    }


def _miscounted(evidence, counts, who):
    """Names a key's first fault only, since all that follows is out of step too."""
    committed, seen = _committed(evidence), defaultdict(list)
    for count in counts:
        seen[count.flow, count.key].append((count.number, count.cause))
    for key in committed.keys() | seen.keys():
        for got, due in zip_longest(seen[key], enumerate(committed.get(key, []), 1)):
            if got != due:
                yield f"{who} got {got} from {key} when {due} was due"
                break


def _heard_wrong(evidence):
    """A step may run again after a crash, but an event that is queued twice also ends twice."""
    counts = dict.fromkeys(evidence.heard)
    yield from _miscounted(evidence, counts, "the topic's flow")
    for count in counts:
        if (outcomes := len(evidence.outcomes.get(count.id, []))) != 1:
            yield f"{count} has {outcomes} outcomes"


def _published_wrong(evidence):
    return _miscounted(evidence, evidence.published, "a subscriber")


def _two_ids(evidence):
    heard = {count._replace(id=None): count.id for count in evidence.heard}
    for count in evidence.published:
        if (other := heard.get(count._replace(id=None), count.id)) != count.id:
            yield f"the topic's flow got {count} with the id {other}"


def _wrong_state(evidence):
    committed = _committed(evidence)
    for key in committed.keys() | evidence.states.keys():
        state, commits = evidence.states.get(key, {}), len(committed.get(key, []))
        if state.get("number", 0) != commits:
            yield f"the state of {key} is {state} after {commits} commits"


ALL = (_heard_wrong, _published_wrong, _two_ids, _wrong_state)
