"""The chaos checker tells the retries and repeats that the promises allow from all others."""

import pytest

from chaos.checker import broken
from chaos.evidence import Accepted, Cycle, Effect, Evidence, Fault, Tick

KEYS = {"a1": "a", "a2": "a", "b1": "b"}
CRASH = Fault("a runner died", True, began=10, cured=11, resumed=12)


def ran(name, began, ended, attempt=1, succeeded=True):
    return Cycle("orders", name, KEYS[name], None, attempt, began, ended, succeeded)


def failed(name, began, ended, attempt=1):
    return ran(name, began, ended, attempt, succeeded=False)


def killed(name, began):
    return failed(name, began, None)


def promises_broken(*cycles, fault=CRASH, stored=None, effects=(), ticks=()):
    names = sorted({cycle.id for cycle in cycles})
    evidence = Evidence(
        accepted=[Accepted(cycles[0].flow, name, KEYS[name]) for name in names],
        cycles=list(cycles),
        statuses=[dict.fromkeys(names, "SUCCESS")],
        outcomes={
            c.id: [stored or (c.ended or 0) + 0.01] for c in sorted(cycles, key=lambda c: c.began)
        },
        faults=[fault],
        leaks=[],
        effects=effects,
        ticks=ticks,
    )
    return set(broken(evidence))


ALLOWED = {
    "keys overlap": [ran("b1", 1, 4), ran("a1", 2, 3)],
    "a retry": [failed("a1", 1, 2), ran("a1", 3, 4, attempt=2), ran("a2", 5, 6)],
    "a crash in a cycle": [killed("a1", 5), ran("a1", 11, 12)],
    "a crash that uses an attempt": [killed("a1", 5), ran("a1", 11, 12, attempt=2)],
    "a crash just after a failure": [failed("a1", 9, 9.9), ran("a1", 11, 12)],
    "a crash just after two cycles": [
        *(ran("a1", 9, 9.9), ran("a2", 9.9, 10)),
        *(ran("a1", 11, 12), ran("a2", 12, 13)),
    ],
}
FORBIDDEN = {
    "it never succeeds": (1, [failed("a1", 1, 2)]),
    "out of order": (2, [ran("a2", 1, 2), ran("a1", 3, 4)]),
    "one key overlaps": (2, [ran("a1", 1, 3), ran("a2", 2, 4)]),
    "past a retry's wait": (2, [failed("a1", 1, 2), ran("a2", 3, 4), ran("a1", 5, 6, attempt=2)]),
    "past a killed cycle": (2, [killed("a1", 9), ran("a2", 11, 12), ran("a1", 13, 14)]),
    "a repeat before the crash": (3, [ran("a1", 9.6, 9.7), ran("a1", 9.8, 9.9)]),
    "a repeat after the recovery": (3, [ran("a1", 13, 14), ran("a1", 15, 16)]),
    "a repeat of what ended long before": (3, [ran("a1", 8, 9), ran("a1", 11, 12)]),
    "an old failure is forgotten": (3, [failed("a1", 8, 9), ran("a1", 11, 12)]),
}


@pytest.mark.parametrize("case", ALLOWED)
def test_what_the_promises_allow_passes(case):
    assert promises_broken(*ALLOWED[case]) == set()


@pytest.mark.parametrize("case", FORBIDDEN)
def test_what_they_forbid_is_found(case):
    promise, cycles = FORBIDDEN[case]
    assert promises_broken(*cycles) == {promise}


def test_a_fault_of_another_service_explains_no_repeat():
    harmless = CRASH._replace(cuts_cycles=False)
    assert promises_broken(*ALLOWED["a crash in a cycle"], fault=harmless) == {3}


def test_no_fault_explains_a_cycle_after_its_outcome_was_stored():
    assert promises_broken(ran("a1", 9, 9.9), ran("a1", 11, 12), stored=9.95) == {3}


def journal_broken(*cycles, weighed, labelled=((1, 2),), fault=CRASH):
    """For one trigger of a flow with two journalled steps, which ran at the given times."""
    effects = [Effect("a1", "weigh", *times) for times in weighed]
    effects += [Effect("a1", "label", *times) for times in labelled]
    cycles = [cycle._replace(flow="parcels") for cycle in cycles]
    return promises_broken(*cycles, fault=fault, effects=effects)


@pytest.mark.parametrize("first", [(5, None), (5, 9.9), (10.5, 10.6)])
def test_a_crash_may_repeat_a_journalled_step_that_was_in_progress_or_had_just_ended(first):
    again = {"weighed": [first, (11, 12)], "labelled": [(12, 13)]}
    assert journal_broken(ran("a1", 13, 14), **again) == set()
    assert journal_broken(ran("a1", 13, 14), **again, fault=CRASH._replace(cuts_cycles=False)) == {
        3
    }


def test_a_crash_may_repeat_a_long_cycle_but_not_its_early_steps():
    cycles = killed("a1", 5), ran("a1", 12, 13)
    assert journal_broken(*cycles, weighed=[(0, 1)]) == set()
    assert journal_broken(*cycles, weighed=[(0, 1), (11, 12)]) == {3}


def test_a_retry_may_repeat_no_journalled_step():
    cycles = failed("a1", 2, 3), ran("a1", 5, 6, attempt=2)
    assert journal_broken(*cycles, weighed=[(0, 1)]) == set()
    assert journal_broken(*cycles, weighed=[(0, 1), (4, 5)]) == {3}


@pytest.mark.parametrize("weighed", [[], [(0, None)]])
def test_a_journalled_step_may_not_be_left_out(weighed):
    assert journal_broken(ran("a1", 2, 3), weighed=weighed) == {3}


@pytest.mark.parametrize(("next_began", "promises"), [(2.1, set()), (2.3, {3})])
def test_a_key_runs_only_about_100_ms_ahead_of_what_is_stored(next_began, promises):
    assert promises_broken(ran("a1", 1, 2), ran("a2", next_began, 3), stored=5) == promises


@pytest.mark.parametrize(
    ("first", "second", "promises"),
    [
        (1, Tick(2, 1, 2), set()),
        (1, Tick(3, 1, 3), {4}),
        (1, Tick(7, 6, 7), {4}),
        (9, Tick(15, 6, 15), set()),
        (1, Tick(91, 90, 11), {4}),
    ],
)
def test_an_instant_fires_on_time_or_is_counted_after_a_fault(first, second, promises):
    assert promises_broken(ran("a1", 1, 2), ticks=[Tick(first, 1, first), second]) == promises
