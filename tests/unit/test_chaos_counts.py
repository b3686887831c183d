"""The chaos checker finds a gap or a repeat in a counter, wherever it shows."""

from dataclasses import replace

import pytest

from chaos.checker import broken
from chaos.evidence import Accepted, Count, Cycle, Evidence, Fault

FLOW = "counters"
ONE, TWO, THREE = (Count(f"event {n}", FLOW, 0, n, f"a{n}") for n in (1, 2, 3))
OTHER = Count("event 4", FLOW, 1, 1, "b1")
COUNTS = [ONE, OTHER, TWO, THREE]
# The first attempt of a2 fails, and a crash makes a3 run twice. The sender of a3 got no answer.
SOUND = Evidence(
    accepted=[Accepted(FLOW, "a1", 0), Accepted(FLOW, "b1", 1), Accepted(FLOW, "a2", 0)],
    cycles=[
        Cycle(FLOW, "a1", 0, None, 1, 1, 2, True),
        Cycle(FLOW, "b1", 1, None, 1, 1, 2, True),
        Cycle(FLOW, "a2", 0, None, 1, 3, 4, False),
        Cycle(FLOW, "a2", 0, None, 2, 5, 6, True),
        Cycle(FLOW, "a3", 0, None, 1, 9, 10, True),
        Cycle(FLOW, "a3", 0, None, 1, 11, 12, True),
    ],
    statuses=[{count.cause: "SUCCESS" for count in COUNTS}],
    outcomes={name: [13] for count in COUNTS for name in (count.cause, count.id)},
    faults=[Fault("a runner died", True, began=10, cured=11, resumed=12)],
    leaks=[],
    heard=COUNTS,
    published=COUNTS,
    states={(FLOW, 0): {"number": 3}, (FLOW, 1): {"number": 1}},
)


def found(**spoiled):
    faults = broken(replace(SOUND, **spoiled))
    assert faults.keys() <= {8}
    return " ".join(faults.get(8, []))


def test_a_retry_and_a_crash_that_count_once_pass():
    assert not found()


def test_only_a_step_may_see_the_same_event_again():
    again = [*COUNTS, TWO, THREE]
    assert not found(heard=again)
    assert "a subscriber got (2, 'a2')" in found(published=again)
    assert "has 2 outcomes" in found(heard=again, outcomes=SOUND.outcomes | {TWO.id: [13, 14]})


SPOILED = {
    "a gap": [ONE, OTHER, THREE],
    "the last is lost": [ONE, OTHER, TWO],
    "a whole key is lost": [ONE, TWO, THREE],
    "a repeat with a new id": [*COUNTS, THREE._replace(id="event 5")],
    "out of order": [ONE, OTHER, THREE, TWO],
    "a state is lost": [ONE, OTHER, TWO, THREE._replace(number=2)],
    "a failed attempt counts": [ONE, OTHER, TWO._replace(number=3), THREE._replace(number=4)],
    "a failed attempt counts and emits": [ONE, OTHER, TWO, THREE._replace(cause="a2")],
    "a key that never ran": [*COUNTS, Count("event 5", FLOW, 2, 1, "c1")],
}


@pytest.mark.parametrize("case", SPOILED)
@pytest.mark.parametrize(("where", "who"), [("heard", "flow got"), ("published", "subscriber got")])
def test_a_wrong_count_is_found_in_the_flow_and_at_the_subscriber(case, where, who):
    assert who in found(**{where: SPOILED[case]})


def test_a_trigger_that_has_not_committed_may_neither_emit_nor_count():
    fault = found(statuses=[SOUND.statuses[0] | {"a3": "ERROR"}])
    assert "got (3, 'a3')" in fault
    assert "after 2 commits" in fault


def test_both_copies_of_an_event_have_one_id():
    assert "with the id event 1" in found(published=[ONE._replace(id="another"), *COUNTS[1:]])


@pytest.mark.parametrize("state", [{}, {"number": 2}, {"number": 4}])
def test_the_final_state_is_the_number_of_commits(state):
    assert "after 3 commits" in found(states=SOUND.states | {(FLOW, 0): state})
