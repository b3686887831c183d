"""Checks that each pause ends exactly once, and with the right result."""

from collections import defaultdict
from math import inf

from chaos.evidence import PAUSES, TIMED_OUT


def _not_once(evidence):
    due = {(wait.id, pause) for wait in evidence.waits for pause in PAUSES}
    for pause in due | evidence.paused.keys() | evidence.woken.keys():
        begun, ended = len(evidence.paused.get(pause, [])), len(evidence.woken.get(pause, []))
        if (begun, ended) != (1, 1):
            yield f"the pause {pause} began {begun} times and ended {ended} times"


def _went_back(evidence):
    """No fault excuses this, however short the time."""
    following = {step: pause for pause, step in PAUSES.items()}
    for effect in evidence.effects:
        stored = evidence.paused.get((effect.id, following.get(effect.step)), [])
        if min(stored, default=inf) < effect.began:
            yield f"{effect} ran after the pause behind it was stored"


def _two_results(evidence):
    values = defaultdict(set)
    for result in evidence.results:
        values[result.id].add(result.value)
    for trigger_id, seen in values.items():
        if len(seen) > 1:
            yield f"the wait of {trigger_id} had the results {sorted(seen)}"


def _wrong_winner(evidence):
    """A delivery is stored between its request and its 200. Within that time, either may win."""
    waits = {wait.id: wait for wait in evidence.waits}
    for result in (result for result in evidence.results if result.id in waits):
        wait = waits[result.id]
        first_stored = min((one.accepted or inf for one in wait.deliveries), default=inf)
        sent = {one.name: one.sent for one in wait.deliveries} | {TIMED_OUT: wait.timeout}
        if sent.get(result.value, inf) > min(first_stored, wait.timeout):
            yield f"{result} should not have won {wait}"
        elif result.value == TIMED_OUT and result.seen < wait.timeout:
            yield f"{result} came before the timeout of {wait}"


ALL = (_not_once, _went_back, _two_results, _wrong_winner)
