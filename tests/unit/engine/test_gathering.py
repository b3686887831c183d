"""`debounce` and `batch`, with a given clock."""

from datetime import timedelta
from unittest import mock

from tests.unit.engine.world import ALWAYS, MANUAL, World
from tidegate.basics.units import MIB
from tidegate.model import events
from tidegate.project.definitions import Batch, Debounce, Retry, Schedule
from tidegate_runner.engine import gathering


def large(**flow):
    world = World(**flow)
    world.checks_ledger = world.checks_order = False
    return world


def test_only_the_newest_runs_once_its_key_is_quiet():
    world = World(debounce=Debounce("30s"), concurrency=5)
    first, other = world.send("a"), world.send("b")
    world.run(20)
    second, newest = world.send("a"), world.send("a")
    world.run(29)
    assert (world.started(), list(world.final)) == ([other], [other])
    world.run(2)
    assert world.started() == [other, newest]
    assert {world.final[seq].reason for seq in (first, second)} == {
        f"superseded by trigger t{newest}"
    }


def test_a_key_that_is_never_quiet_runs_after_ten_times_that():
    world = World(keyed=False, debounce=Debounce("3s"))
    for _ in range(35):
        world.send()
        world.run(2)
    assert [round(at) for _, at, _ in world.starts] == [30, 62]


def test_waits_go_on_where_they_were_after_a_restart():
    world = World(debounce=Debounce("30s"))
    world.send("a")
    newest = world.send("a")
    world.run(20)
    world.start_runner()
    world.run(11)
    assert [(seq, round(at)) for seq, at, _ in world.starts] == [(newest, 30)]


def test_a_backlog_is_debounced_as_a_whole():
    world = large(debounce=Debounce("1s"))
    world.deactivate()
    sent = []
    for number in range(3000):
        sent.append(world.send(number % 3))
        world.clock += 1
    world.activate()
    world.run(5)
    assert (world.started(), len(world.final)) == (sent[-3:], 3000)


def test_no_trigger_gives_way_to_one_that_is_filtered_discarded_or_replayed():
    world = World(debounce=Debounce("1s"))
    meant, unwanted = world.send("a"), world.send("a", wanted=False)
    world.discard(world.send("a"))
    replay = world.send("a", replay_of="t0")
    world.run(5)
    assert world.started() == [meant, replay]
    assert world.final[unwanted].reason == "it does not match `when`"


def test_a_time_from_a_wrong_clock_does_not_hold_a_key():
    world = World(debounce=Debounce("1s"))
    world.clock += timedelta(days=9).total_seconds()
    read = world.send("a")
    world.run(0.1)
    unread, world.clock = world.send("b"), 0
    world.run(2)
    assert world.started() == [read, unread]


def test_a_batch_goes_when_it_is_full_and_the_rest_after_max_wait():
    world = World(batch=Batch(3, "10s"))
    sent, other = [world.send("a") for _ in range(7)], world.send("b")
    world.run(9)
    assert world.cycles == [sent[:3], sent[3:6]]
    world.run(2)
    assert world.cycles[2:] == [sent[6:], [other]]


def test_a_batch_goes_early_once_its_key_is_quiet():
    world = World(batch=Batch(100, "1h", "2s"))
    sent = []
    for _ in range(5):
        sent.append(world.send("a"))
        world.run(1.5)
    assert not world.cycles
    world.run(1)
    assert world.cycles == [sent]


def test_a_batch_has_at_most_32_mib_and_counts_only_what_matches():
    world = World(batch=Batch(2))
    big = [world.send("a", size=20 * MIB) for _ in range(2)]
    mixed = [world.send("b", wanted=wanted) for wanted in (True, False, False, True, True)]
    world.run(5)
    assert sorted(world.cycles) == [big[:1], big[1:], mixed[:4], mixed[4:]]
    assert [world.final[seq].status for seq in mixed[:4]] == [
        "SUCCESS",
        *["SKIPPED"] * 2,
        "SUCCESS",
    ]


def test_a_retry_has_the_same_members_less_the_discarded():
    world = World(batch=Batch(10, "1s"), retry=Retry(attempts=9, delay="5s"))
    sent = [world.send("a", fails=fails) for fails in (0, ALWAYS, 1, 0)]
    world.run(2)
    later = world.send("a")
    for seq in sent[:2]:
        world.discard(seq)
    world.start_runner()
    world.run(2)
    assert world.cycles == [sent]
    world.run(60)
    assert world.cycles == [sent, sent[2:], [later]]
    assert [world.final[seq].attempt for seq in (*sent[2:], later)] == [2, 2, 1]


def test_a_batch_has_the_same_members_after_a_crash():
    world = World(batch=Batch(10, "1s"))
    sent = [world.send("a", seconds=5) for _ in range(3)]
    world.run(1.2)
    later = world.send("a")
    world.start_runner()
    world.run(60)
    assert world.cycles == [sent, sent, [later]]


def test_the_largest_batch_fits_the_log_when_it_succeeds_and_when_it_is_parked():
    world = large(batch=Batch(10_000), on_error="park", on_failure="alarm")
    sent = [world.send("a", fails=number == 0) for number in range(20_000)]
    world.run(60)
    assert world.cycles == [sent[:10_000], sent[10_000:]]
    assert (len(world.final), len(world.parked), len(world.alarms)) == (20_000, 10_000, 1)
    finished = world.stored(events.RunFinished)
    assert [(len(run.triggers), run.omitted) for run in finished] == [(1, 9999)] * 2
    assert world.reads == 20_000


def test_a_key_with_a_long_backlog_holds_up_no_other_key():
    world = large(batch=Batch(10, "1s"), concurrency=2)
    for _ in range(3000):
        world.send("hangs", seconds=1000)
    other = world.send("b")
    world.run(3)
    assert other in world.final


def test_other_triggers_of_the_flow_do_not_wait():
    world = World(batch=Batch(10, "1h"))
    world.send("a")
    manual = world.send(queue=MANUAL)
    world.run(1)
    assert world.cycles == [[manual]]


def test_a_tick_takes_one_batch_for_each_of_its_cycles():
    world = World(keyed=False, batch=Batch(4), schedule=Schedule(every="1m"), max_cycles=2)
    sent = [world.send() for _ in range(10)]
    world.run(30)
    world.tick()
    world.run(30)
    assert world.cycles == [sent[:4], sent[4:8]]


def test_what_waits_is_gathered_once_the_flow_gets_a_batch():
    world = World(keyed=False)
    first, *rest = [world.send(fails=number == 0) for number in range(50)]
    world.run(1)
    world.define(batch=Batch(100))
    world.activate()
    world.run(5)
    assert world.cycles == [[first], [first], rest]


def test_what_does_not_match_keeps_no_batch_from_filling():
    world = large(batch=Batch(10, "1h"))
    sparse = [world.send("a", wanted=number % 100 == 0) for number in range(1000)]
    world.run(1)
    full = [world.send("b") for _ in range(10)]
    world.run(1)
    assert world.cycles == [sparse[:901], full]


def test_a_tick_leaves_what_still_waits_to_the_next_one():
    world = World(batch=Batch(4, "1h"), schedule=Schedule(every="1m"), max_cycles=9)
    sent = [world.send("a") for _ in range(5)]
    world.tick()
    manual = world.send(queue=MANUAL)
    world.run(1)
    assert world.cycles == [sent[:4], [manual]]


def test_a_trigger_that_has_gone_by_itself_joins_no_later_batch():
    world = World(keyed=False, concurrency=5, batch=Batch(2), retry=Retry(delay="60s"))
    world.send(fails=1)
    world.run(2)
    for batch in (None, Batch(2)):
        world.define(batch=batch)
        world.send()
        world.run(2)
        world.start_runner()
    world.run(200)
    assert sorted(world.started()) == [2, 2, 4, 6]


def test_retries_read_nothing_again():
    world = large(batch=Batch(2), retry=Retry(delay="60s"), concurrency=20)
    sent = [world.send(key, fails=turn == 0) for turn in range(4) for key in range(300)]
    world.run(400)
    assert len(world.final) == world.reads == len(sent)


def test_a_full_batch_does_not_wait_behind_too_many_short_ones():
    with mock.patch.object(gathering, "MOST_AHEAD", 100):
        world = large(batch=Batch(10, "1h"))
    for key in range(600):
        world.send(key)
    world.run(5)
    full = [world.send("x") for _ in range(10)]
    world.run(60)
    assert full in world.cycles


def test_a_debounced_trigger_that_was_cut_off_is_not_superseded():
    world = World(debounce=Debounce("1s"))
    begun = world.send("a", seconds=5)
    world.run(2)
    newer = world.send("a")
    world.deactivate()
    world.lose_lease()
    world.run(1)
    world.start_runner()
    world.activate()
    world.run(20)
    assert world.started() == [begun, begun, newer]


def test_a_runner_keeps_its_lane_while_many_wait_and_still_confirms_discards():
    world = large(batch=Batch(2, "1m"))
    first, *_ = [world.send(key) for key in (*range(600), 1)]
    world.run(1)
    world.discard(first)
    world.run(1)
    assert (world.state.owner, world.confirmed_discards) == ("r", {first})
    world.run(120)
    assert (world.state.owner, len(world.final)) == (None, 600)


def test_a_smaller_size_splits_a_held_batch_until_one_trigger_holds_the_key():
    world = World(batch=Batch(8))
    sent = [world.send("a", fails=ALWAYS * (number == 5)) for number in range(8)]
    world.may_split = True
    for size in (8, 4, 1):
        world.define(batch=Batch(size))
        world.activate()
        world.run(5)
    assert world.cycles == [sent, sent[:4], sent[4:], sent[4:5], sent[5:6]]
    assert world.waiting() == sent[5:]


def test_no_trigger_is_passed_over_when_room_changes_during_a_read():
    world = World(batch=Batch(size=2, max_wait="1s"))
    with mock.patch.object(gathering.Gathering, "room", lambda *_: world.random.randint(3, 6)):
        sent = [world.send("a") for _ in range(60)]
        world.run(60)
    assert [seq for cycle in world.cycles for seq in cycle] == sent


def test_the_replay_of_a_parked_batch_waits_for_all_its_members_and_takes_no_others():
    world = World(batch=Batch(5, "100ms"))
    past = events.Past("t0", 1, batch=events.ParkedBatch("t0", 3, [1]))
    before, first, _ = (world.send("a", past=one) for one in (None, past, past))
    world.run(5)
    assert world.started() == [before]
    _, after = world.send("a", past=past), world.send("a")
    world.run(1)
    cycles = [outcome.batch for _, outcome in sorted(world.final.items())]
    assert cycles == [f"t{seq}" for seq in (before, first, first, first, after)]
