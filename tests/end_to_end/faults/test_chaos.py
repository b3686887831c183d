"""A short trial of faults on a cluster, and that its checker can fail."""

import time
from dataclasses import replace
from itertools import pairwise

import pytest

from chaos import checker, trial
from chaos.evidence import COUNTING, STEPS_DONE_ONCE, TIMED_OUT, Fault
from chaos.senders import HELD, LIGHT

# A busy machine takes long to start a cluster and to recover from each fault.
pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    return trial.run(tmp_path_factory.mktemp("chaos"), 6, None, 0, load=LIGHT)


def broken(evidence, **spoiled):
    """Only `just chaos` judges how soon things happen, as other load changes that."""
    now = time.time()
    untimed = {"faults": [Fault("the whole trial", True, 0, now, now)]}
    return checker.broken(replace(evidence, **untimed | spoiled), without=[checker.ran_ahead])


def test_one_fault_of_each_kind_breaks_no_promise(evidence):
    kinds = {fault.label.split()[0] for fault in evidence.faults}
    assert len(kinds) >= 7 and len({fault.cured for fault in evidence.faults}) < len(kinds)
    assert broken(evidence) == {}


def test_the_trial_has_retries_a_held_key_and_keys_that_run_at_once(evidence):
    retried = {cycle.flow for cycle in evidence.cycles if cycle.attempt > 1}
    assert {"orders", "invoices"} <= retried
    assert {trigger.flow for trigger in evidence.accepted} > {"ledger", "calls"}
    released = min(c.began for c in evidence.cycles if c.key == HELD and c.succeeded)
    assert released > evidence.faults[-1].resumed
    # This flow has one lane, so only its concurrency lets cycles overlap.
    spans = sorted((c.began, c.ended) for c in evidence.cycles if c.flow == "invoices" and c.ended)
    assert any(began < ended for (_, ended), (began, _) in pairwise(spans))


def test_the_trial_retries_journalled_flows_and_ends_waits_in_both_ways(evidence):
    assert {cycle.flow for cycle in evidence.cycles if cycle.attempt > 1} >= {
        "shipments",
        "parcels",
    }
    steps = {step for steps in STEPS_DONE_ONCE.values() for step in steps}
    assert {effect.step for effect in evidence.effects} == steps
    assert {result.value == TIMED_OUT for result in evidence.results} == {True, False}


def test_the_trial_counts_with_several_keys_and_retries_cycles_that_have_emitted(evidence):
    keys = {(flow, key) for flow in COUNTING for key in range(LIGHT.few_keys)}
    assert {(count.flow, count.key) for count in evidence.heard} == evidence.states.keys() == keys
    failed = {cycle.id for cycle in evidence.cycles if cycle.ended and not cycle.succeeded}
    assert {count.flow for count in evidence.published if count.cause in failed} == set(COUNTING)


def test_the_checker_finds_what_a_patched_gateway_accepts_and_does_not_store(tmp_path):
    assert 1 in checker.broken(trial.run(tmp_path, 1, 0, 150, broken_by="lose", load=LIGHT))


def lose(evidence, first, _second):
    return {"cycles": [cycle for cycle in evidence.cycles if cycle.id != first]}


def swap(evidence, first, second):
    other = {first: second, second: first}
    return {"cycles": [c._replace(id=other.get(c.id, c.id)) for c in evidence.cycles]}


def overlap(evidence, first, _second):
    late = time.time()
    return {"cycles": [c._replace(ended=late) if c.id == first else c for c in evidence.cycles]}


def record_twice(evidence, first, _second):
    return {"outcomes": evidence.outcomes | {first: 2 * evidence.outcomes[first]}}


def fire_twice(evidence, *_):
    tick = next(cycle for cycle in evidence.cycles if cycle.instant)
    return {"cycles": [*evidence.cycles, tick._replace(id="another")]}


def stall(*_):
    return {"faults": [Fault("a fault", True, 0, 1, 16.1)]}


def disagree(evidence, first, _second):
    return {"statuses": [*evidence.statuses[:2], evidence.statuses[2] | {first: "QUEUED"}]}


def skip_a_count(evidence, *_):
    return {"published": evidence.published[1:]}


@pytest.mark.parametrize(
    ("spoil", "promise"),
    [
        (lose, 1),
        (swap, 2),
        (overlap, 2),
        (record_twice, 3),
        (fire_twice, 4),
        (stall, 5),
        (disagree, 6),
        (skip_a_count, 8),
    ],
)
def test_the_checker_finds_a_broken_promise_in_spoiled_evidence(evidence, spoil, promise):
    first, second, *_ = (t.id for t in evidence.accepted if (t.flow, t.key) == ("orders", 0))
    assert promise in broken(evidence, **spoil(evidence, first, second))


def test_the_checker_finds_a_leaked_secret(evidence, tmp_path):
    (tmp_path / "1.blk").write_bytes(b"\0" + trial.SECRET.encode())
    assert 7 in broken(evidence, leaks=trial.leaks(tmp_path))
