"""How cycles are grouped into runs, how they are cut off, and what a crash is blamed on."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.harness.contexts import NOON
from tests.unit.engine.world import ALWAYS, QUEUE, World
from tidegate.model import events
from tidegate.project.definitions import Retry, Schedule, Step
from tidegate_queue import stopped_flows
from tidegate_runner.engine import verdicts
from tidegate_runner.engine.key import Key, Taken
from tidegate_runner.engine.runs import Cause
from tidegate_runner.engine.takeover import KILLS_THE_RUNNER
from tidegate_runner.protocol import Ended


def runs(world):
    return [(run.status, len(run.triggers)) for run in world.stored(events.RunFinished)]


def test_a_failure_leaves_the_place_before_it_and_stops_the_flow_once():
    world = World(keyed=False)
    good, bad, _ = world.send(), world.send(fails=1), world.send()
    world.run(1)
    assert (runs(world), world.started()) == ([("ERROR", 2)], [good, bad])
    assert good <= world.state.places[QUEUE] < bad

    def decide(state=world.state):
        return stopped_flows.decide(world.catalog, "f1", [state], NOON)

    assert decide().reason == f"trigger t{bad} failed: boom"
    world.change(decide())
    assert decide() is None
    world.activate()
    assert decide() is None


def test_a_lone_trigger_is_recorded_at_once_and_a_steady_stream_shares_runs():
    world = World(keyed=False)
    world.send()
    world.run(0.045)
    assert runs(world) == [("SUCCESS", 1)]
    for _ in range(200):
        world.send()
        world.run(0.01)
    world.run(1)
    assert 25 <= len(runs(world)) <= 50
    for run in world.stored(events.RunFinished):
        assert run.triggers[-1].received_at - run.started_at <= timedelta(milliseconds=50)


def test_a_run_whose_sender_waits_does_not_wait_for_further_triggers():
    world = World(keyed=False)
    world.latencies = (0.001,)
    for number in range(1, 6):
        world.send(reply_to="a gateway")
        world.run(0.02)
        assert len(runs(world)) == number


def test_no_cycle_starts_while_an_old_outcome_is_unrecorded():
    world = World(concurrency=2)
    for number in range(90):
        world.send(number, seconds=0.02)
    world.run(0.1)
    world.append_seconds = 5
    world.run(0.2)
    before = len(world.starts)
    world.run(3)
    assert len(world.starts) == before < 30


def test_nor_does_one_that_was_admitted_earlier_and_has_waited_for_its_runs_start():
    world = World(concurrency=2)
    slow = world.send("a", seconds=0.5)
    world.run(0.3)
    world.append_seconds = 5
    late = world.send("b")
    while late not in world.started():
        world.run(0.05)
    assert slow in world.final


@pytest.mark.parametrize("concurrency", [None, 5])
def test_max_runtime_counts_from_each_cycles_own_start(concurrency):
    world = World(concurrency=concurrency, max_runtime="2s", on_error="park")
    slow = [world.send("a", seconds=1.9) for _ in range(5)]
    hangs, after = world.send("a", seconds=100), world.send("a")
    world.run(20)
    assert [world.final[seq].status for seq in (*slow, after)] == ["SUCCESS"] * 6
    assert "max_runtime" in world.final[hangs].error


def test_cancelling_ends_one_cycle_of_a_run_and_stops_nothing():
    world = World(concurrency=5)
    first, second, behind = world.send(1, seconds=5), world.send(2, seconds=5), world.send(1)
    world.run(1)
    world.cancel(first)
    world.run(10)
    statuses = [world.final[seq].status for seq in (first, second, behind)]
    assert (statuses, world.state.stop) == (["CANCELLED", "SUCCESS", "SUCCESS"], None)


@pytest.mark.parametrize("cause", [Cause.SHUTDOWN, Cause.LEASE_LOST])
def test_tidegates_own_trouble_uses_up_no_attempt(cause):
    world = World()
    seq = world.send(1, seconds=5)
    world.run(1)
    world.engine.cut_off(cause, world.now)
    world.run(10)
    assert (runs(world), world.final[seq].attempt) == ([("CANCELLED", 0), ("SUCCESS", 1)], 1)


@pytest.mark.parametrize("concurrency", [None, 100])
def test_a_trigger_that_keeps_killing_the_runner_runs_alone_and_then_fails(concurrency):
    world = World(concurrency=concurrency, on_error="park")
    sent = [world.send(number) for number in range(60)]
    poison, deaths, seen = sent[40], 0, 0
    while world.waiting() and deaths < 20:
        world.run(0.0005)
        if poison in world.started()[seen:]:
            deaths, seen = deaths + 1, len(world.starts)
            company = world.starts[-1][2]
            world.start_runner()
    assert (deaths <= 6, company, world.final[poison].error) == (True, 1, KILLS_THE_RUNNER)
    assert {(o.status, o.attempt) for s, o in world.final.items() if s != poison} == {
        ("SUCCESS", 1)
    }


def scheduled(**flow):
    return World(schedule=Schedule(every="1m"), max_cycles=5, **flow)


@pytest.mark.parametrize("concurrency", [None, 3])
def test_a_tick_takes_at_most_max_cycles_and_one_with_nothing_to_take_makes_no_run(concurrency):
    world = scheduled(concurrency=concurrency)
    for number in range(7):
        world.send(number)
    world.run(1)
    assert world.starts == []
    for _ in range(3):
        world.tick()
        world.run(1)
    assert (runs(world), world.state.last_runtime > NOON) == (
        [("SUCCESS", 5), ("SUCCESS", 2)],
        True,
    )
    assert world.engine.is_at_rest


def test_a_scheduled_flow_stops_after_max_errors_ticks_that_fail():
    world = scheduled(keyed=False, max_errors=2)
    bad = world.send(fails=ALWAYS)
    for stopped in (False, True):
        world.tick()
        world.run(1)
        assert bool(world.state.stop) == stopped
    assert world.started() == [bad, bad]


def test_a_tick_lasts_through_a_retry_and_a_crash():
    world = scheduled(keyed=False, retry=Retry(delay="10s"))
    sent = [world.send(fails=number == 1) for number in range(7)]
    world.tick()
    world.run(5)
    world.start_runner()
    world.run(60)
    assert list(world.final) == sent[:5]


def test_a_long_tick_of_a_flow_with_many_steps_fits_its_events():
    world = World(keyed=False, schedule=Schedule(every="1m"), max_cycles=1000, steps=[Step()] * 200)
    world.checks_ledger = world.checks_order = False
    for _ in range(1000):
        world.send()
    world.tick()
    world.run(10)
    assert runs(world) == [("SUCCESS", 1000)]


def asked_to_wait(seconds, retry, chance=0):
    world = World(retry=retry, on_error="park")
    seq = world.send()
    taken = Taken(Key(world.engine.queues.fed, "a", seq), seq, world.triggers[seq][1])
    ended = Ended(0, NOON, NOON, error="429", least_wait=seconds)
    return verdicts.outcome(taken, ended, None, world.engine.terms, chance)


@given(st.integers(0, 80_000), st.floats(0, 1), st.sampled_from([None, "1d"]))
def test_a_retry_waits_as_long_as_the_server_asks_even_past_max_delay(seconds, chance, within):
    retry = Retry(for_=within, delay="4s", max_delay="10s")
    waits = (asked_to_wait(seconds, retry, chance).retry_at - NOON).total_seconds()
    assert max(seconds, 4) <= waits <= max(seconds, 4) + 1


def test_a_wait_that_a_server_asks_for_is_bounded_by_for_or_else_by_a_day():
    assert asked_to_wait(3e9, Retry()).retry_at == NOON + timedelta(days=1)
    assert asked_to_wait(2 * 86400, Retry(for_="3d")).retry_at == NOON + timedelta(days=2)
    too_long = asked_to_wait(3e9, Retry(for_="6h"))
    assert too_long.parked and too_long.error.endswith("would end after the retry's `for`")


def test_a_wait_that_a_server_asks_for_adds_no_attempt():
    for retry in (None, Retry(attempts=1)):
        failed = asked_to_wait(26, retry)
        assert (failed.retry_at, failed.parked, failed.error) == (None, True, "429")


def test_a_run_names_the_failure_for_good_and_not_one_that_will_be_retried():
    world = World(concurrency=2, retry=Retry(attempts=2))
    world.send(1, fails=ALWAYS)
    world.run(3)
    for_good, retried = world.stored(events.RunFinished)[::-1]
    both = replace(
        for_good, triggers=[replace(for_good.triggers[0], error="held"), *retried.triggers]
    )
    assert (both.error, retried.error) == ("held", "boom")
