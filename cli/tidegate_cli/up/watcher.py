"""Runs the two jobs of `up --watch` beside the services."""

import asyncio
from pathlib import Path

from tidegate.client import AsyncClient
from tidegate.store.log import Log
from tidegate_cli import show
from tidegate_cli.up import finished_triggers
from tidegate_cli.up.saved_changes import SavedChanges


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._changes = SavedChanges(folder)

    async def run(self, url: str, token: str, log: Log, after: int) -> None:
        """Prints the triggers whose runs end after that sequence."""
        show.say("Watching for saved changes.\n")
        async with AsyncClient(url, token) as client, asyncio.TaskGroup() as jobs:
            jobs.create_task(self._changes.apply_each(client))
            jobs.create_task(finished_triggers.print_each(log, after, client))
