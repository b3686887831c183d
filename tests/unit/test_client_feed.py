"""How both clients follow a feed that breaks off."""

import pytest

from tests.harness.receiver import receiver
from tidegate.client import ApiError, AsyncClient, Client, clients

REPLIES = [
    (200, 'id: 1\ndata: "a\u2028b"\n\nid: 2\n\nid: 3\ndata: "cut o'),
    (503, "restarting"),
    (200, 'id: 3\r\ndata: "whole"\r\n\r\n'),
    (401, "rotated"),
]


async def blocking(url, seen):
    with Client(url, "token") as client:
        for event in client.events():
            seen.append(event)


async def awaiting(url, seen):
    async with AsyncClient(url, "token") as client:
        async for event in client.events():
            seen.append(event)


@pytest.mark.parametrize("follow", [blocking, awaiting])
async def test_a_feed_resumes_after_its_last_whole_event_until_it_is_refused(follow, monkeypatch):
    monkeypatch.setattr(clients, "_RECONNECT_SECONDS", 0)
    replies, seen = ((status, {}, text.encode()) for status, text in REPLIES), []
    with receiver(lambda _: next(replies)) as gateway, pytest.raises(ApiError) as refusal:
        await follow(gateway.url, seen)
    assert refusal.value.status == 401
    assert seen == [("1", "a\u2028b"), ("3", "whole")]
    positions = [request.headers.get("Last-Event-ID") for request in gateway.requests]
    assert positions == [None, "2", "2", "3"]
