"""Settling pauses, and their index, where processes race or die between two appends."""

import contextlib
from datetime import timedelta

import pytest
from msgspec.structs import replace

from tests.harness.contexts import NOON, QUEUE, received
from tidegate.basics.statuses import Status
from tidegate.model import keys, outcomes, subjects
from tidegate.model.affected import WaitedIn
from tidegate.model.events import Awaited, Pause, TriggerPaused
from tidegate.store import pauses, streams
from tidegate.store.errors import Conflict, NotDone
from tidegate.store.open_pauses import OpenPauses

UNTIL = NOON + timedelta(hours=1)


@pytest.fixture
def index(log, tmp_path):
    """Makes an index in the folder of that name."""
    with contextlib.ExitStack() as cleanup:

        def make(name):
            (folder := tmp_path / name).mkdir(exist_ok=True)
            return cleanup.enter_context(contextlib.closing(OpenPauses(log, folder)))

        yield make


async def pause(log, seq, awaited=None):
    trigger = received(f"t{seq}")
    outcome = outcomes.of(seq, trigger, Status.SCHEDULED, NOON, NOON, pause=Pause("p", UNTIL))
    record = TriggerPaused("orders", "f1", QUEUE, outcome, trigger, awaited)
    await log.append(subjects.PAUSED, record)
    return record


async def deliver(log, key, at=NOON, **more):
    head, tail = keys.hashed(key)
    delivery = replace(received(key=head, key_tail=tail, **more), received_at=at)
    return await log.append(subjects.webhook_queue("pay", head % 2), delivery)


async def test_of_two_that_settle_one_pause_only_one_does_even_if_it_then_dies(log, index):
    await pause(log, 1)
    one, other = index("one"), index("other")
    guards = [await pauses.up_to_date(log, each) for each in (one, other)]
    await pauses.settle(log, one, guards[0], {one.at("f1", 1): (QUEUE, received())})
    with pytest.raises(Conflict):
        await pauses.settle(log, other, guards[1], {other.at("f1", 1): (QUEUE, received())})
    await pauses.up_to_date(log, other)
    assert other.at("f1", 1) is None
    assert await log.counts(streams.TRIGGERS, QUEUE) == {QUEUE: 1}


async def test_a_pause_that_ends_while_it_is_stored_again_stays_ended(log, index):
    records = [await pause(log, seq) for seq in (1, 2)]
    old, retention, scheduler = await log.end(streams.RUNS), index("queue"), index("scheduler")
    await pauses.up_to_date(log, retention)
    guard = await pauses.up_to_date(log, scheduler)
    await pauses.settle(log, scheduler, guard, {scheduler.at("f1", 1): None})
    await pauses.restate(log, retention, records)
    await log.purge(streams.RUNS, old + 1)
    await log.purge(streams.TRIGGERS, await log.end(streams.TRIGGERS))
    await pauses.up_to_date(log, fresh := index("fresh"))
    assert fresh.within(WaitedIn("orders", "f1", "p")) == {"f1": [2]}


@pytest.mark.parametrize("deliveries_first", [True, False])
async def test_a_pause_gets_the_first_delivery_in_its_time(log, index, deliveries_first):
    earlier = await deliver(log, "a", NOON - timedelta(minutes=1))
    own = await deliver(log, "a")
    await deliver(log, "a", replay_of="t0")
    first = await deliver(log, "a", UNTIL)
    await deliver(log, "a")
    await deliver(log, "b", UNTIL + timedelta(milliseconds=1))
    a, b = keys.of_value("a"), keys.of_value("b")
    await pause(log, 1, Awaited("pay", a, own))
    await pause(log, 2, Awaited("pay", a, own, NOON - timedelta(hours=1)))
    await pause(log, 3, Awaited("pay", a, own, NOON))
    await pause(log, 4, Awaited("pay", b, own))
    folded = index("one")
    if deliveries_first:
        await folded.catch_up_deliveries("pay")
    await folded.catch_up()
    await folded.catch_up_deliveries("pay")
    assert [folded.at("f1", seq).delivery for seq in (1, 2, 3, 4)] == [first, earlier, first, None]
    assert {one.seq for one in folded.due(NOON.timestamp(), 10)} == {1, 2, 3}


async def test_an_index_of_another_log_is_emptied_and_no_one_settles_from_it(log, index):
    await pause(log, 1)
    guard = await pauses.up_to_date(log, running := index("shared"))
    stale = running.at("f1", 1)
    await log.purge(streams.RUNS, await log.end(streams.RUNS))
    await pauses.up_to_date(log, started := index("shared"))
    assert started.at("f1", 1) is None
    with pytest.raises(Conflict):
        await pauses.settle(log, running, guard, {stale: None})


async def test_a_damaged_index_is_built_anew(log, index, tmp_path):
    await pause(log, 1)
    await (first := index("one")).catch_up()
    first.close()
    (file,) = (tmp_path / "one").glob("*.sqlite")
    file.write_bytes(bytes(100) + file.read_bytes()[100:])
    with pytest.raises(NotDone, match="in the data folder"):
        await first.catch_up()
    await first.catch_up()
    assert first.at("f1", 1)


async def test_a_restore_takes_back_the_wakes_of_pauses_that_its_run_stream_lacks(log, index):
    for seq in (1, 2):
        await pause(log, seq)
    guard = await pauses.up_to_date(log, live := index("live"))
    woken = {live.at("f1", seq): (QUEUE, received(f"t{seq}")) for seq in (1, 2)}
    await pauses.settle(log, live, guard, woken)
    # The run stream was saved before the second trigger paused.
    await log.delete(streams.RUNS, live.at("f1", 2).record)
    await pauses.undo_unknown(log, index("restored"))
    assert [
        entry.decode().trigger_id for entry in await log.read(streams.TRIGGERS, QUEUE, 0, 9)
    ] == ["t1"]
    await pause(log, 2)
    await pauses.up_to_date(log, later := index("later"))
    assert later.within(WaitedIn("orders", "f1", "p")) == {"f1": [2]}
