"""How requests wait, and are refused, under overload."""

import asyncio
from collections import Counter

import pytest

from tidegate.store.errors import NotDone
from tidegate_gateway.http.stalls import STALL_SECONDS, Stalls
from tidegate_gateway.ingress import waiting_room
from tidegate_gateway.ingress.parsing_slots import ParsingSlots


async def test_requests_wait_for_room_in_order_and_are_refused_if_none_comes(monkeypatch):
    room, entered = [False], []
    door = waiting_room.WaitingRoom(lambda: room[0])

    async def request(number):
        if not door.enter():
            await door.wait()
        entered.append(number)

    early = asyncio.gather(*map(request, range(100)))
    while len(door._waiting) < 100:
        await asyncio.sleep(0)
    assert entered == []
    room[0] = True
    await asyncio.gather(request(100), early)
    assert entered == list(range(101))
    assert Counter(door.enter() for _ in range(1000))[True] <= 256

    room[0] = False
    monkeypatch.setattr(waiting_room, "_PATIENCE", 0.01)
    with pytest.raises(NotDone, match="more triggers arrive"):
        await request(101)


async def test_large_bodies_for_one_address_hold_up_no_other_and_no_smaller_ones():
    turns, release = ParsingSlots(), asyncio.Event()

    async def parse(address, size):
        async with turns.take(address, size):
            await release.wait()

    flood = asyncio.gather(*(parse("busy", 30_000_000) for _ in range(10)))
    await asyncio.sleep(0)
    async with asyncio.timeout(5), turns.take("other", 30_000_000), turns.take("busy", 100_000):
        release.set()
    await flood


async def test_a_body_that_trickles_is_refused_and_a_feed_may_wait_after_its_body():
    stalls, messages = Stalls(), asyncio.Queue()

    async def read(receive):
        while True:
            await receive()

    async def outlasts(*chunks, more):
        reading = asyncio.create_task(read(stalls.paced(messages.get)))
        for second in range(STALL_SECONDS + 3):
            for chunk in chunks[second : second + 1]:
                messages.put_nowait({"body": chunk, "more_body": more})
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            stalls.tick()
        return reading.cancel() or reading.exception().status

    assert await outlasts(*[b"x" * 2000] * 40, more=True) is True
    assert await outlasts(b"", more=False) is True
    assert await outlasts(*[b"x"] * 40, more=True) == 408
