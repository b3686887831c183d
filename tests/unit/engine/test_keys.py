"""What a failing or waiting key does to the others, and what it costs."""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.unit.engine.world import ALWAYS, LANE, MANUAL, QUEUE, World
from tidegate.model import events, keys
from tidegate.project.definitions import Retry
from tidegate_queue import stopped_flows
from tidegate_runner.engine.window import KNOWN_PER_KEY


def large(**flow):
    world = World(**flow)
    world.checks_ledger = world.checks_order = False
    return world


@pytest.mark.parametrize("concurrency", [None, 10])
def test_a_held_key_lets_the_others_pass_and_resumes_in_order(concurrency):
    world = World(concurrency=concurrency, on_failure="alarm")
    bad, behind, other = world.send("a", fails=1), world.send("a"), world.send("b")
    world.run(1)
    assert (list(world.final), world.state.held, world.state.stop) == ([other], 1, None)
    assert [(a.trigger_id, a.deactivated) for a in world.alarms] == [(f"t{bad}", False)]
    world.start_runner()
    world.run(1)
    assert world.started().count(bad) == 1
    world.retry(bad)
    world.run(1)
    assert (world.started()[-2:], world.final[bad].attempt) == ([bad, behind], 2)


def test_one_request_to_retry_gives_one_attempt_and_a_discard_frees_the_key():
    world = World()
    bad, behind = world.send("a", fails=ALWAYS), world.send("a")
    world.run(1)
    world.retry(bad)
    world.run(5)
    assert world.started() == [bad, bad]
    world.discard(bad)
    world.run(1)
    assert (world.started()[2:], world.state.held) == ([behind], 0)


def test_a_run_that_has_yet_to_start_does_not_take_a_discarded_trigger():
    world = World(concurrency=5)
    world.send("slow", seconds=100)
    world.send("quick", seconds=0.2)
    world.run(0.1)
    world.append_seconds = 1
    world.run(0.16)
    dropped = world.send("a")
    world.run(0.03)
    assert [run.running for run in world.engine.runs.values()][1:] == [[dropped]]
    world.discard(dropped)
    world.run(10)
    assert dropped not in world.started()


def test_without_a_key_a_retry_holds_the_queue_unless_concurrency_gives_up_the_order():
    world = World(keyed=False, retry=Retry(delay="1h"))
    flaky, second, manual = world.send(fails=1), world.send(), world.send(queue=MANUAL)
    world.run(10)
    assert world.started() == [flaky, manual]
    world.define(concurrency=2)
    world.run(10)
    assert world.started() == [flaky, manual, second]
    world.run(5000)
    assert world.waiting() == []


def test_concurrency_is_used_in_full_and_never_passed_also_as_it_changes():
    world = large(concurrency=250)
    for number in range(3000):
        world.send(number, seconds=1)
    world.run(3.5)
    assert max(n for *_, n in world.starts) == 250
    world.define(concurrency=40)
    world.run(0.1)
    before = len(world.starts)
    world.run(100)
    assert max(n for *_, n in world.starts[before:]) == 40
    assert world.waiting() == []
    assert max(len(run.triggers) for run in world.stored(events.RunFinished)) == 100


@pytest.mark.parametrize("cause", [{"fails": ALWAYS}, {"seconds": 1000}], ids=["held", "slow"])
def test_a_backlog_behind_one_key_takes_no_memory_and_is_not_read_again(cause):
    world = large(concurrency=10)
    world.send("a", **cause)
    for _ in range(5000):
        world.send("a")
    other = world.send("b")
    world.run(5)
    window = world.engine.queues.fed
    assert list(world.final) == [other]
    assert (
        len(window.bodies) + sum(len(key.seqs) for key in window.keys.values()) <= 2 * KNOWN_PER_KEY
    )
    assert [entry.count for entry in world.load().keys[QUEUE].values()] == [5001]
    world.reads = 0
    world.start_runner()
    later = world.send("c")
    world.run(1)
    assert (later in world.final, world.reads) == (True, 1)


def test_a_thousand_held_keys_stop_the_flow_and_every_alarm_is_raised():
    world = large(concurrency=500, on_failure="alarm")
    for number in range(3000):
        world.send(number, fails=ALWAYS)
    world.run(30)
    assert keys.MAX_HELD <= world.state.held == len(world.starts) <= keys.MAX_HELD + 500
    assert "1,000 keys are held" in world.catalog.why_inactive(world.flow, world.state)
    assert Counter(a.trigger_id for a in world.alarms) == {f"t{s}": 1 for s in world.started()}
    assert sum(alarm.deactivated for alarm in world.alarms) == 1


def test_held_keys_count_across_lanes_until_an_activation():
    world = World()
    half = events.LaneState(held=500, revision=world.catalog.revision)

    def decide(*states):
        return stopped_flows.decide(world.catalog, LANE.flow_id, states, world.now.time)

    assert decide(half, replace(half, held=499)) is None
    assert decide(half, half).reason == "1,000 keys are held"
    world.activate()
    assert decide(half, half) is None


def test_while_too_many_keys_wait_for_a_retry_no_new_key_is_taken(monkeypatch):
    monkeypatch.setattr(keys, "MAX_RETRYING", 100)
    world = large(concurrency=10, retry=Retry(delay="1m"))
    for number in range(300):
        world.send(number, fails=1)
    world.run(30)
    assert 100 <= len(world.starts) <= 110
    world.run(600)
    assert world.waiting() == []


def test_a_lane_with_many_held_keys_loads_from_a_bounded_part_of_its_events():
    world = large(concurrency=50)
    for number in range(200):
        world.send(number, fails=ALWAYS)
    for number in range(1000):
        world.send(f"good {number}")
        world.run(0.2)
    ledger = world.load()
    assert (ledger.size, len(world.log) > 2000) == (200, True)
    assert len(world.log) - ledger.head.base < 300
    assert sum(len(e.changes.keys.get(QUEUE, ())) for e in world.log if e.changes) < 4 * 1000


def test_a_failure_of_format_1_keeps_its_wait_and_its_key_for_whole_hashes_too():
    world = World(retry=Retry(delay="1h"))
    old, newer, other = world.send("a", short=True), world.send("a"), world.send("b")
    failure = events.Failure(old, 2, world.now.time.replace(hour=13), 2, world.now.time)
    state = events.LaneState(failures={QUEUE: failure})
    world.log.append(events.LaneRestated(flow="orders", flow_id="f1", state=state))
    world.start_runner()
    world.run(60)
    assert (world.started(), world.state.failures) == ([other], {})
    world.run(3600)
    assert (world.started(), world.final[old].attempt) == ([other, old, newer], 3)


def test_keys_that_share_32_bits_are_told_apart():
    seen = {}
    twins = next(
        (seen[head], n)
        for n in range(10**6)
        if seen.setdefault(head := keys.hashed(str(n))[0], n) != n
    )
    world = World()
    world.send(twins[0], fails=ALWAYS)
    other = world.send(twins[1])
    world.run(1)
    assert list(world.final) == [other]
