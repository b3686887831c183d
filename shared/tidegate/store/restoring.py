"""Makes the streams of a backup agree, which were saved one after the other while work went on."""

from datetime import timedelta

from tidegate.model import subjects
from tidegate.model.events import OutboxRelayed
from tidegate.store import pauses, streams
from tidegate.store.jetstream import Found
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses

_LONGEST_BATCH = 1001


async def reconcile(log: Log, index: OpenPauses) -> None:
    """Call it before any service has started on the log. It may be repeated."""
    await _drop_cut_batch(log, streams.TRIGGERS)
    await _undo_unknown_events(log, await _drop_cut_batch(log, streams.RUNS))
    await pauses.undo_unknown(log, index)


def _is_unfinished(message: Found) -> bool:
    return b"Nats-Batch-Id:" in message.hdrs and b"Nats-Batch-Commit:" not in message.hdrs


def _batch_of(message: Found) -> bytes:
    return message.hdrs.partition(b"Nats-Batch-Id:")[2].partition(b"\r")[0]


async def _drop_cut_batch(log: Log, stream: str) -> Found | None:
    """A snapshot can end in the middle of an atomic batch. Returns the last message before that."""
    cut, end, before = list[Found](), await log.end(stream), None
    # A batch whose last message has merely been purged or erased was whole.
    last = await log.with_headers(stream, end) if end else None
    open_batch = last and _is_unfinished(last) and _batch_of(last)
    for seq in range(end, max(end - _LONGEST_BATCH, 0), -1):
        if message := await log.with_headers(stream, seq):
            if not (open_batch and _batch_of(message) == open_batch):
                before = message
                break
            cut.insert(0, message)
    await _drop(log, stream, cut)
    return before


async def _undo_unknown_events(log: Log, last: Found | None) -> None:
    """Takes back the events of cycles that the run stream lacks, since those will run again."""
    after = await log.last_before(streams.TRIGGERS, last.time - timedelta(minutes=1)) if last else 0
    known = last.seq if last else await log.end(streams.RUNS)
    async for mark in log.read_all(streams.TRIGGERS, subjects.relayed("*"), after):
        if mark.expect(OutboxRelayed).seq > known:
            batch, seq = list[Found](), mark.seq
            while message := await log.with_headers(streams.TRIGGERS, seq):
                batch.append(message)
                if not _is_unfinished(message):
                    break
                seq += 1
            await _drop(log, streams.TRIGGERS, batch)


async def _drop(log: Log, stream: str, batch: list[Found]) -> None:
    """A message with an id stays, with its copy, as the broker would refuse it a second time."""
    stays = False
    for message in batch:
        stays = b"Nats-Msg-Id:" in message.hdrs or (
            stays and bool(subjects.topic_of(message.subject))
        )
        if not stays:
            await log.delete(stream, message.seq)
