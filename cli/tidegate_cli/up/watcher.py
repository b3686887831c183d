"""Runs the two jobs of `up --watch` beside the services."""

import asyncio
from pathlib import Path

from tidegate.client import AsyncClient
from tidegate.store import streams
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_cli import show
from tidegate_cli.up import finished_triggers
from tidegate_cli.up.saved_changes import SavedChanges


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._changes = SavedChanges(folder)
        self._after = 0

    async def pass_earlier_runs(self, log: Log) -> None:
        """Call it before a runner starts, so that every run of this `up` is printed."""
        self._after = await persist("read the log", lambda: log.end(streams.RUNS))

    async def run(self, url: str, token: str, log: Log) -> None:
        show.say("Watching for saved changes.\n")
        async with AsyncClient(url, token) as client, asyncio.TaskGroup() as jobs:
            jobs.create_task(self._changes.apply_each(client))
            jobs.create_task(finished_triggers.print_each(log, self._after, client))
