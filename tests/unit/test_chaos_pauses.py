"""The chaos checker finds a pause that does not end exactly once, or with the wrong result."""

from dataclasses import replace

import pytest

from chaos.checker import broken
from chaos.evidence import (
    TIMED_OUT,
    Accepted,
    Cycle,
    Delivery,
    Effect,
    Evidence,
    Fault,
    Result,
    Wait,
)

TIMEOUT = 5
PAID, NAP = ("cart", "paid"), ("cart", "nap")


def cart(*results, sent=()):
    """A cart's evidence. `sent` has the times of each delivery's request and of its 200."""
    deliveries = [Delivery(f"#{number}", *times) for number, times in enumerate(sent, 1)]
    return Evidence(
        accepted=[Accepted("carts", "cart", 0)],
        cycles=[Cycle("carts", "cart", 0, None, 1, 9, 9.1, True)],
        statuses=[{"cart": "SUCCESS"}],
        outcomes={"cart": [10]},
        faults=[Fault("a runner died", True, began=1, cured=2, resumed=3)],
        leaks=[],
        effects=[Effect("cart", "reserve", 0.8, 0.9), Effect("cart", "decide", 7, 7.1)],
        waits=[Wait("cart", TIMEOUT, deliveries)],
        results=[Result("cart", value, 7) for value in results or [TIMED_OUT]],
        paused={PAID: [2], NAP: [8]},
        woken={PAID: [6], NAP: [8.5]},
    )


def found(evidence, promise=3):
    faults = broken(evidence)
    assert faults.keys() <= {promise}
    return " ".join(faults.get(promise, []))


WINNERS = {
    "nothing is sent": ([], {TIMED_OUT}),
    "it is stored in time": ([(3, 3.1)], {"#1"}),
    "it is stored just in time": ([(4.98, 4.999)], {"#1"}),
    "it comes with the timeout": ([(4.99, 5.01)], {"#1", TIMED_OUT}),
    "it gets no answer": ([(3, None)], {"#1", TIMED_OUT}),
    "it is late": ([(5.01, 5.02)], {TIMED_OUT}),
    "two are stored": ([(3, 3.1), (4, 4.1)], {"#1"}),
    "the first of two gets no answer": ([(3, None), (4, 4.1)], {"#1", "#2"}),
}


@pytest.mark.parametrize("case", WINNERS)
@pytest.mark.parametrize("result", [TIMED_OUT, "#1", "#2"])
def test_the_first_delivery_that_is_stored_in_time_wins(case, result):
    sent, winners = WINNERS[case]
    fault = found(cart(result, result, sent=sent))
    assert not fault if result in winners else "should not have won" in fault


def test_the_delivery_and_the_timeout_may_not_both_win():
    assert "had the results" in found(cart("#1", TIMED_OUT, sent=[(4.99, 5.01)]))


def test_a_timeout_may_not_come_early():
    early = replace(cart(), results=[Result("cart", TIMED_OUT, TIMEOUT - 0.01)])
    assert "came before the timeout" in found(early)


@pytest.mark.parametrize(("begun", "ended"), [(1, 2), (2, 1), (2, 2), (1, 0), (0, 0)])
def test_a_pause_begins_and_ends_once(begun, ended):
    paused, woken = {PAID: [2], NAP: [8] * begun}, {PAID: [6], NAP: [8.5] * ended}
    fault = found(replace(cart(), paused=paused, woken=woken))
    assert f"began {begun} times and ended {ended} times" in fault


def test_a_crash_may_repeat_the_step_before_a_pause_only_until_the_pause_is_stored():
    def again(when):
        return replace(cart(), effects=[*cart().effects, Effect("cart", "reserve", when, when)])

    assert not found(again(1.9))
    assert "after the pause behind it was stored" in found(again(2.1))


def test_a_trigger_that_stays_paused_is_stuck():
    stuck = replace(cart(), statuses=[{"cart": "SUCCESS", "other": "SCHEDULED"}])
    assert "other is still SCHEDULED" in found(stuck, promise=5)
