"""A short trial of faults on a cluster, and that its checker can fail."""

from collections import Counter
from dataclasses import replace

import pytest

from chaos import checker, faults, trial


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    return trial.run(tmp_path_factory.mktemp("chaos"), 1, len(faults.ALL), 1000)


def test_one_fault_of_each_kind_breaks_no_promise(evidence):
    assert len(evidence.recoveries) == len(faults.ALL)
    assert {trigger.flow for trigger in evidence.accepted} == {"orders", "calls"}
    # How soon work resumes depends on the machine's load, so only `just chaos` judges that.
    assert checker.broken(replace(evidence, recoveries=[])) == {}


def test_the_checker_finds_what_a_patched_gateway_accepts_and_does_not_store(tmp_path):
    assert 1 in checker.broken(trial.run(tmp_path, 1, 0, 100, broken_by="lose"))


def lose(evidence, first, _second):
    return {"cycles": [cycle for cycle in evidence.cycles if cycle.id != first]}


def swap(evidence, first, second):
    other = {first: second, second: first}
    return {"cycles": [c._replace(id=other.get(c.id, c.id)) for c in evidence.cycles]}


def overlap(evidence, first, _second):
    return {"cycles": [c._replace(ended=c.ended + 600 * (c.id == first)) for c in evidence.cycles]}


def record_twice(evidence, first, _second):
    return {"outcomes": evidence.outcomes + Counter([first])}


def fire_twice(evidence, *_):
    tick = next(cycle for cycle in evidence.cycles if cycle.instant)
    return {"cycles": [*evidence.cycles, tick._replace(id="another")]}


def stall(*_):
    return {"recoveries": [("a fault", 15.1)]}


def disagree(evidence, first, _second):
    return {"statuses": [*evidence.statuses[:2], evidence.statuses[2] | {first: "QUEUED"}]}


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
    ],
)
def test_the_checker_finds_a_broken_promise_in_spoiled_evidence(evidence, spoil, promise):
    first, second, *_ = (trigger.id for trigger in evidence.accepted if trigger.key == 0)
    spoiled = replace(evidence, **{"recoveries": [], **spoil(evidence, first, second)})
    assert promise in checker.broken(spoiled)


def test_the_checker_finds_a_leaked_secret(evidence, tmp_path):
    (tmp_path / "1.blk").write_bytes(b"\0" + trial.SECRET.encode())
    assert 7 in checker.broken(replace(evidence, leaks=trial.leaks(tmp_path)))
