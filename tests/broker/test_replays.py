"""Storing the replays of a batch, where the broker refuses some of them."""

import pytest

from tests.harness.contexts import QUEUE, received
from tidegate.store.errors import NotDone
from tidegate.store.log import unique
from tidegate.store.objects import INLINE_LIMIT, Gone, Objects
from tidegate_gateway.actions import replays

BODY = b"x" * (INLINE_LIMIT + 1)


async def test_a_replay_that_is_stored_keeps_its_body_when_a_later_one_is_refused(log, monkeypatch):
    objects, store = Objects(log), log.store
    names = ("repeated", "stored", "refused")
    triggers = [await objects.attach(received(name), BODY) for name in names]
    copies = [replays._Copy(None, QUEUE, [], one, unique(one.trigger_id)) for one in triggers]
    await store(QUEUE, log.encode(received("earlier")), unique("repeated"))

    async def until_full(subject, data, headers=None, *more):
        if headers == unique("refused"):
            raise NotDone("the store is full")
        return await store(subject, data, headers, *more)

    monkeypatch.setattr(log, "store", until_full)
    with pytest.raises(NotDone, match="full"):
        await replays.Replay(log, None, str, from_start=False)._store(copies)
    assert await objects.get(triggers[1].object) == BODY
    with pytest.raises(Gone):
        await objects.get(triggers[2].object)
