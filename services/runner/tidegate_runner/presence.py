"""Sends this runner's heartbeats, and tells from the others' which runners are alive.

A runner stops its work after 10 s without an acknowledged heartbeat, and others take over after
12 s of silence. Shorter times would end every run at each election in a broker cluster.
"""

import asyncio
import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tidegate.basics.ids import short_id
from tidegate.model import subjects
from tidegate.service.warden import Warden
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate.store.troubles import persist

BEAT_SECONDS = 1.0
LEASE_SECONDS = 10.0
SILENCE_SECONDS = 12.0
# The runner gives up a little before its warden kills, so it never blames a step for that.
_LEASE_MARGIN = 0.5
_ALIVE, _LEFT = b"alive", b"left"


class Silence:
    """Measures how long each runner has been silent, counting only while the broker answers."""

    def __init__(self) -> None:
        self._clock = 0.0
        self._last_answer: float | None = None
        self._heard: dict[str, float] = {}

    def answered(self, now: float) -> None:
        # A longer gap means that this process stood still, and may have missed an outage.
        if self._last_answer is not None:
            self._clock += min(now - self._last_answer, 2 * BEAT_SECONDS)
        self._last_answer = now

    def unanswered(self) -> None:
        self._last_answer = None

    def heard(self, runner: str) -> None:
        self._heard[runner] = self._clock

    def left(self, runner: str) -> None:
        self._heard[runner] = float("-inf")

    def is_gone(self, runner: str) -> bool:
        return self._clock - self._heard.get(runner, 0) >= SILENCE_SECONDS


class Presence:
    def __init__(self, log: Log, folder: Path) -> None:
        self.id = short_id()
        self.silence = Silence()
        self.leased = asyncio.Event()
        self._log = log
        self._folder = folder
        self._position = 0
        self._deadline = 0.0
        self._leased_since = float("inf")
        # The warden and the workers inherit this lock, so it is free only when all are dead.
        draft = folder / f"{self.id}.new"
        self.lock = os.open(draft, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        draft.rename(folder / f"{self.id}.lock")
        self.warden = Warden([self.lock])

    def held_since(self, moment: float) -> bool:
        """Tells whether this runner has held its lease without a break since that moment."""
        return self._leased_since <= moment and time.monotonic() < self._deadline

    async def beat(self, on_beat: Callable[[], None], on_lapse: Callable[[], None]) -> None:
        while True:
            await persist("store a heartbeat", partial(self._beat, on_lapse), holds_triggers=True)
            on_beat()
            await asyncio.sleep(BEAT_SECONDS)

    async def _beat(self, on_lapse: Callable[[], None]) -> None:
        sent = time.monotonic()
        try:
            await self._announce_the_dead()
            seq = await self._log.store(subjects.heartbeat(self.id), _ALIVE)
            self._renew(sent, on_lapse)
            self.silence.answered(time.monotonic())
            if seq == self._position + 1:
                self._position = seq
            else:
                await self._read_heartbeats()
        except Unavailable:
            self.silence.unanswered()
            self._check_lease(on_lapse)
            raise

    async def leave(self) -> None:
        self.warden.close()
        with contextlib.suppress(Unavailable):
            await self._log.store(subjects.heartbeat(self.id), _LEFT)
            (self._folder / f"{self.id}.lock").unlink(missing_ok=True)

    def _check_lease(self, on_lapse: Callable[[], None]) -> None:
        if self.leased.is_set() and time.monotonic() >= self._deadline:
            self.leased.clear()
            self._leased_since = float("inf")
            on_lapse()

    def _renew(self, sent: float, on_lapse: Callable[[], None]) -> None:
        self._check_lease(on_lapse)
        self.warden.extend(sent + LEASE_SECONDS)
        self._deadline = sent + LEASE_SECONDS - _LEASE_MARGIN
        if not self.leased.is_set():
            self._leased_since = time.monotonic()
            self.leased.set()

    async def is_gone(self, runner: str) -> bool:
        """Reads the latest heartbeats before it says yes, as a new runner may be unheard yet."""
        if self.silence.is_gone(runner):
            await self._read_heartbeats()
        return self.silence.is_gone(runner)

    async def _read_heartbeats(self) -> None:
        async for entry in self._log.read_all(streams.HEARTBEATS, ">", self._position):
            if entry.seq > self._position:
                self._position = entry.seq
                note = self.silence.left if entry.data == _LEFT else self.silence.heard
                note(entry.subject.rpartition(".")[2])

    async def _announce_the_dead(self) -> None:
        """Marks as gone each runner of this data folder whose lock is free, which saves 12 s."""
        for path in self._folder.glob("*.lock"):
            with contextlib.suppress(OSError), path.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                await self._log.store(subjects.heartbeat(path.stem), _LEFT)
                path.unlink()
