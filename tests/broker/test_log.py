"""The log, and each workaround for its libraries, on a real broker."""

import asyncio
import io
import os
from datetime import UTC, datetime
from unittest import mock

import pytest
from msgspec.structs import replace

from tests.harness.contexts import STARTED
from tidegate.basics.errors import CannotStart
from tidegate.model import subjects
from tidegate.service import broker_version
from tidegate.store import streams
from tidegate.store.errors import Conflict, NotDone, Unavailable
from tidegate.store.group_commit import GroupCommit
from tidegate.store.log import guard, unique
from tidegate.store.objects import Gone, Objects
from tidegate.store.requester import Message
from tidegate.store.troubles import persist
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.http.stalls import STALL_SECONDS, Stalls
from tidegate_runner.engine.orders import Append
from tidegate_runner.lanes import ownership
from tidegate_runner.lanes.quota import Quota

A, B = subjects.webhook_queue("a"), subjects.webhook_queue("b")


async def stored(log, subject=">"):
    return [entry.data async for entry in log.read_all(streams.TRIGGERS, subject)]


async def test_reads_give_one_subject_in_order_whether_dense_or_sparse(log):
    messages = [Message(B if n % 97 else A, b"%d" % n) for n in range(2000)]
    for start in range(0, 2000, 500):
        await log.store_batch(messages[start : start + 500], 5)
    for subject in (A, B):
        assert await stored(log, subject) == [data for s, data, _ in messages if s == subject]


async def test_an_oversized_event_is_refused_and_the_connection_survives(log):
    with pytest.raises(NotDone, match="max_payload"):
        await log.store(A, b"x" * (log.client.max_payload - 5), {"Some-Header": "x" * 50})
    assert await log.store(A, b"next") == 1


def append(log, *events):
    return ownership.append(log, Quota(log), 0, Append(list(events)))


async def test_one_of_two_guarded_appends_wins(log):
    rivals = [append(log, replace(STARTED, run_id=run)) for run in "ab"]
    results = await asyncio.gather(*rivals, return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["Conflict", "int"]


@pytest.mark.parametrize(("method", "count"), [("append", 1), ("append_together", 3)])
async def test_an_append_whose_answer_was_lost_finds_itself(log, monkeypatch, method, count):
    real = getattr(log, method)

    async def stored_but_unanswered(*arguments, **guard):
        monkeypatch.undo()
        await real(*arguments, **guard)
        raise Unavailable

    monkeypatch.setattr(log, method, stored_but_unanswered)
    events = [replace(STARTED, run_id=str(n), started_at=datetime.now(UTC)) for n in range(count)]
    assert await append(log, *events) == await log.end(streams.RUNS) == count
    with pytest.raises(Conflict):
        await append(log, *events)


async def test_group_commit_keeps_order_and_falls_back_to_single_writes(log):
    commit, bodies = GroupCommit(log), [b"%d" % n for n in range(100)]
    await asyncio.gather(*(commit.store(A, body, None) for body in bodies[:50]))
    # Abandoned batches make the broker refuse new ones.
    for n in range(60):
        headers = {"Nats-Batch-Id": f"open{n}", "Nats-Batch-Sequence": "1"}
        await log.client.publish(B, b"never", headers=headers)
    with pytest.raises(NotDone):
        await log.store_batch([Message(B, b"refused")] * 2, 2)
    await asyncio.gather(*(commit.store(A, body, None) for body in bodies[50:]))
    assert await stored(log) == bodies


async def test_a_crowd_that_does_not_send_again_is_stored_whole(log):
    commit, bodies = GroupCommit(log), [b"%d" % n for n in range(40)]
    seqs = await asyncio.gather(*(commit.store(A, body, unique(body.hex())) for body in bodies))
    assert (seqs, await stored(log)) == (list(range(1, 41)), bodies)
    again = (commit.store(A, body, unique(body.hex())) for body in bodies)
    assert [repeat.seq for repeat in await asyncio.gather(*again, return_exceptions=True)] == seqs


async def test_a_write_with_little_time_left_is_refused_and_spares_its_group(log, monkeypatch):
    commit = GroupCommit(log)
    with monkeypatch.context() as patch:
        patch.setattr("tidegate.store.group_commit.ANSWER_SECONDS", 0.3)
        late = commit.store(A, b"late", None)
    await asyncio.gather(*(commit.store(A, b"fresh", None) for _ in range(10)))
    with pytest.raises(NotDone, match="too slow"):
        await late
    assert await stored(log) == [b"fresh"] * 10


async def test_each_write_of_a_group_gets_its_sequence_and_its_own_conflict(log):
    commit, queues = GroupCommit(log), [subjects.webhook_queue(f"w{n}") for n in range(20)]
    seqs = await asyncio.gather(*(commit.store(queue, b"1", guard(0)) for queue in queues))
    assert seqs == [(await log.last(streams.TRIGGERS, queue)).seq for queue in queues]
    seqs[7] = 0
    again = (commit.store(q, b"2", guard(seq)) for q, seq in zip(queues, seqs, strict=True))
    results = await asyncio.gather(*again, return_exceptions=True)
    assert [type(result) for result in results] == [int] * 7 + [Conflict] + [int] * 12
    assert (await stored(log)).count(b"2") == 19


async def test_following_survives_a_broker_restart(log, broker):
    following = log.follow(streams.TRIGGERS, 0, 10)
    waiting = asyncio.ensure_future(anext(following))
    await log.store(A, b"before")
    assert [entry.data for entry in (await waiting)[0]] == [b"before"]
    waiting = asyncio.ensure_future(anext(following))
    broker.kill()
    broker.start()
    await persist("store", lambda: log.store(A, b"after"))
    assert [entry.data for entry in (await waiting)[0]] == [b"after"]


async def test_an_object_without_its_chunks_is_gone_and_does_not_hang(log):
    objects, body = Objects(log), os.urandom(3_000_000)
    await objects.put("large", io.BytesIO(body))
    assert await objects.get("large") == body
    bucket = streams.PAYLOAD_BUCKET
    await log.client.jetstream().purge_stream(f"OBJ_{bucket}", subject=f"$O.{bucket}.C.>")
    for name in ("large", "unknown"):
        with pytest.raises(Gone):
            await objects.get(name)


async def test_a_lower_cap_deletes_nothing(log):
    await log.store_batch([Message(A, b"x" * 50_000)] * 40, 5)
    await streams.declare(log.client.jetstream(), 2**20, 1)
    assert len(await stored(log)) == 40
    with pytest.raises(NotDone, match="maximum bytes"):
        await log.store(A, b"x" * 1000)


async def test_a_trigger_that_arrives_while_the_cap_is_lowered_pushes_none_out(log, monkeypatch):
    await log.store_batch([Message(A, b"x" * 50_000)] * 40, 5)
    update = (js := log.client.jetstream()).update_stream

    async def just_after_a_trigger(config):
        if config.name == streams.TRIGGERS:
            await log.store(A, b"late")
        return await update(config)

    monkeypatch.setattr(js, "update_stream", just_after_a_trigger)
    await streams.declare(js, 2**20, 1)
    assert len(await stored(log)) == 41


async def test_answers_pass_the_client_by_and_other_messages_do_not(log):
    others = await log.client.subscribe("other")
    before = log.client.stats["in_msgs"]
    # A stored header that looks like one of those which a read adds.
    await log.store_batch([Message(A, b"%d" % n, {"Nats-Sequence": "9"}) for n in range(3)])
    assert await log.read(streams.TRIGGERS, A, 0, 9) == [(n + 1, A, b"%d" % n) for n in range(3)]
    assert log.client.stats["in_msgs"] == before
    with pytest.raises(Unavailable, match="did not answer"):
        await log.store("other", b"unanswered", timeout=0.05)
    assert (await others.next_msg()).data == b"unanswered"
    with pytest.raises(NotDone, match="not ready"):
        await log.store("nobody", b"")


@pytest.mark.parametrize("answer", [b"", b"{}", b"+ACK"])
async def test_a_subscribers_answer_is_not_taken_for_the_brokers(log, answer):
    async def reply(message):
        if message.reply:
            await message.respond(answer)

    # No stream has this subject, so the subscriber alone answers.
    await log.client.subscribe("other", cb=reply)
    with pytest.raises(Unavailable):
        await log.store("other", b"single", timeout=0.1)
    with pytest.raises(Unavailable):
        await log.store_batch([Message("other", b"batched")] * 2, 0.1)


async def test_writes_that_arrive_while_a_batch_opens_join_it(log):
    groups = []

    async def written(queues):
        groups.append(queues)

    commit = GroupCommit(log, written)
    early = [commit.store(A, b"early", None) for _ in range(8)]
    await asyncio.sleep(0)
    assert await asyncio.gather(*early, commit.store(B, b"late", None)) == list(range(1, 10))
    assert groups == [{A, B}]


def test_an_old_broker_is_refused():
    broker_version.check_version(broker_version.parse_version("nats-server: v2.15.1"))
    with pytest.raises(CannotStart, match=r"2\.15\.0 is too old"):
        broker_version.check_version(broker_version.parse_version("nats-server: v2.15.0"))


async def test_a_body_that_stalls_is_refused():
    stalls = Stalls()
    reading = asyncio.ensure_future(stalls.guard(asyncio.Event().wait))
    for _ in range(STALL_SECONDS + 1):
        await asyncio.sleep(0)
        assert not reading.done()
        stalls.tick()
    with pytest.raises(HttpError, match="stalled"):
        await reading


async def test_single_messages_are_read_together_and_a_deleted_one_is_none(log):
    queue = subjects.webhook_queue("single")
    seqs = [await log.store(queue, b"%d" % n, {"Nats-Msg-Id": f"single {n}"}) for n in range(300)]
    await log.delete(streams.TRIGGERS, seqs[7])
    with mock.patch.object(log, "at", wraps=log.at) as from_the_leader:
        found = await log.each_at(streams.TRIGGERS, seqs)
    assert [found[seq] and found[seq].data for seq in seqs] == [
        None if n == 7 else b"%d" % n for n in range(300)
    ]
    assert from_the_leader.call_count == 1


async def test_a_socket_that_has_closed_unnoticed_is_an_outage_and_no_crash(log):
    client, closed = log.client, RuntimeError("the handler is closed")
    with mock.patch.object(client._transport, "writelines", side_effect=closed):
        # The first write ends nats-py's flusher, and the second is then made by its caller.
        for _ in range(2):
            with pytest.raises(Unavailable):
                await log.store(A, b"", timeout=0.05)
        assert client._flusher_task.done()
