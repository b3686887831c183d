"""`up` replaces a service that hangs, and leaves one alone that works."""

import asyncio
import os
import sys

from tests.harness.stack import alive
from tidegate.service import pulse
from tidegate_cli.up.supervisor import Supervisor

# It beats until the file `hang` appears, and then blocks its event loop.
SERVICE = """
import asyncio, os, pathlib, time
from tidegate.service import pulse

async def main():
    pulse.keep_beating()
    with open("starts", "a") as starts:
        print(os.getpid(), file=starts)
    while not pathlib.Path("hang").exists():
        await asyncio.sleep(0.01)
    os.remove("hang")
    time.sleep(600)

asyncio.run(main())
"""


async def test_a_service_that_hangs_is_killed_and_started_again(tmp_path, monkeypatch):
    async def start_number(number):
        while len(pids := (tmp_path / "starts").read_text().split()) < number:
            await asyncio.sleep(0.01)
        return int(pids[number - 1])

    (tmp_path / "starts").touch()
    with (tmp_path / "lock").open("w") as lock:
        supervisor = Supervisor(lock.fileno())
        supervisor.start("it", [sys.executable, "-c", SERVICE], os.environ, tmp_path, beats=True)
        first = await start_number(1)
        (tmp_path / "hang").touch()
        monkeypatch.setattr(pulse, "_BEAT_SECONDS", 0.05)
        assert await start_number(2) != first and not alive(first)
        await supervisor.stop("it")
        supervisor.close()


async def test_a_pulse_is_silent_only_after_many_missed_beats_in_a_row(monkeypatch):
    beats, sleeps = {59, 118}, []

    async def sleep(seconds):
        sleeps.append(seconds)
        if len(sleeps) in beats:
            os.write(watched.writing, b".")

    monkeypatch.setattr(pulse.asyncio, "sleep", sleep)
    with pulse.opened() as watched:
        await watched.until_silent()
    assert sum(sleeps) == 118 + 60
