"""The time that a service goes by when its clock or the broker's jumps."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tidegate.basics import wall_clock

DAY, START = 86400, 1_800_000_000


@pytest.fixture
def machine(monkeypatch):
    clocks = SimpleNamespace(own=START, steady=50)
    monkeypatch.setattr(wall_clock, "time", SimpleNamespace(time=lambda: clocks.own))
    monkeypatch.setattr(wall_clock, "_steady", lambda: clocks.steady)
    monkeypatch.setattr(wall_clock, "_State", SimpleNamespace(origin=None, is_in_doubt=False))
    return clocks


def broker_says(seconds):
    return wall_clock.compare(datetime.fromtimestamp(seconds, UTC))


@pytest.mark.parametrize(("own", "brokers"), [(DAY, 0), (-DAY, 0), (0, DAY), (0, -DAY)])
def test_time_goes_on_from_when_the_clocks_last_agreed(machine, own, brokers):
    assert broker_says(START) == 0
    machine.own, machine.steady = START + 5 + own, 55
    assert wall_clock.seconds() == START + 5
    assert broker_says(START + 5 + brokers) == own - brokers
    assert (wall_clock.seconds(), wall_clock.is_in_doubt()) == (START + 5, True)


def test_a_jump_of_both_is_followed(machine):
    broker_says(START)
    machine.own += DAY
    assert wall_clock.is_in_doubt()
    broker_says(START + DAY)
    assert (wall_clock.seconds(), wall_clock.is_in_doubt()) == (START + DAY, False)


@pytest.mark.parametrize("brokers", [START - DAY, START + DAY])
def test_a_start_without_agreement_goes_by_the_earlier_clock(machine, brokers):
    broker_says(brokers)
    assert wall_clock.seconds() == min(START, brokers)
