"""What a restore makes of streams that were saved at different moments."""

import contextlib
from functools import partial
from unittest import mock

from tests.harness.contexts import NOON, QUEUE, STARTED
from tidegate.model import subjects
from tidegate.model.events import OutboxRelayed, StatesSaved
from tidegate.store import restoring, streams
from tidegate.store.log import unique
from tidegate.store.open_pauses import OpenPauses
from tidegate.store.requester import Message
from tidegate.store.states import States


async def relay(log, outbox_seq, *names):
    mark = Message(subjects.relayed("f1"), log.encode(OutboxRelayed(outbox_seq, 1, True, 0, NOON)))
    messages = [mark]
    for name in names:
        once = unique(name) if name.endswith("id") else None
        messages += [
            Message(QUEUE, name.encode(), once),
            Message(subjects.topic("t"), name.encode()),
        ]
    return await log.store_batch(messages)


async def reconcile(log, folder):
    with contextlib.closing(OpenPauses(log, folder)) as index:
        await restoring.reconcile(log, index)


async def end_of(ends, real, stream):
    return ends.get(stream) or await real(stream)


async def stored(log, subject):
    return [entry.data.decode() async for entry in log.read_all(streams.TRIGGERS, subject)]


async def test_a_batch_that_a_snapshot_has_cut_is_dropped_whole(log, tmp_path):
    lane = STARTED.lane.subject
    whole = await log.append_together((lane, STARTED, None), (lane, STARTED, None))
    cut = await log.append_together(*[(lane, STARTED, None)] * 3)
    await log.delete(streams.RUNS, cut)
    await relay(log, 1, "a")
    await log.delete(streams.TRIGGERS, last := await relay(log, whole, "b", "c"))
    # No call shortens a stream, so this gives the ends that such a snapshot has.
    with mock.patch.object(
        log, "end", partial(end_of, {streams.RUNS: cut - 1, streams.TRIGGERS: last - 1}, log.end)
    ):
        await reconcile(log, tmp_path)
    await reconcile(log, tmp_path)
    assert (await log.last(streams.RUNS, lane)).seq == whole
    assert await stored(log, QUEUE) == await stored(log, subjects.topic("t")) == ["a"]
    assert (await log.last(streams.TRIGGERS, subjects.relayed("f1"))).decode().seq == 1


async def test_a_batch_whose_last_message_was_purged_stays(log, tmp_path):
    known = await log.append(STARTED.lane.subject, STARTED)
    await log.delete(streams.TRIGGERS, await relay(log, known, "a", "b"))
    await reconcile(log, tmp_path)
    assert await stored(log, QUEUE) == ["a", "b"]


async def test_events_of_cycles_that_will_run_again_are_taken_back(log, tmp_path):
    known = await log.append(STARTED.lane.subject, STARTED)
    await relay(log, known, "a")
    await relay(log, known + 1, "b", "with id", "c")
    await relay(log, known + 2, "d")
    await reconcile(log, tmp_path)
    assert await stored(log, QUEUE) == await stored(log, subjects.topic("t")) == ["a", "with id"]
    assert (await log.last(streams.TRIGGERS, subjects.relayed("f1"))).decode().seq == known


async def test_a_file_of_states_is_not_believed_for_another_log(log, tmp_path):
    saved = await log.append(subjects.states("f1", "saved"), StatesSaved("f1", {"k": b"old"}))
    with contextlib.closing(States(log, tmp_path, "runner")) as before:
        await before.catch_up("f1")
        assert before.get("f1", "k") == b"old"
    await log.delete(streams.RUNS, saved)
    with contextlib.closing(States(log, tmp_path, "runner")) as after:
        assert after.get("f1", "k") == b""
        await after.catch_up("f1")
        assert after.get("f1", "k") == b""
