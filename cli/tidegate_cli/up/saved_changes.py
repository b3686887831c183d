"""Applies each saved change to the project's file or code, for `up --watch`."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from watchfiles import awatch

from tidegate.basics.errors import Invalid
from tidegate.client import ApiError, AsyncClient
from tidegate.model.stop_reasons import is_failure
from tidegate.project import environment, project_file, python_files
from tidegate.project.half_saved import CUT_SECONDS, is_cut
from tidegate.project.python_files import Sources
from tidegate_cli import show, step_code

# The services take a changed `.env` once it has stood for a moment.
_ENV_SECONDS = 0.25
_FILE, _ENV = os.fsencode(project_file.NAME), os.fsencode(environment.FILE)


def read(folder: Path) -> Sources:
    """The code may read `.env` as it is imported, so a change there reloads it too."""
    found = Sources()
    with contextlib.suppress(OSError):
        found = python_files.read(folder) | {_FILE: (folder / project_file.NAME).read_bytes()}
        found[_ENV] = (
            (folder / environment.FILE).read_bytes()
            if (folder / environment.FILE).is_file()
            else b""
        )
    return found


def cut_short(before: Sources, now: Sources) -> list[str]:
    """Names the files that have lost their end. Such a file may be valid, and yet lack steps."""
    return [os.fsdecode(name) for name, old in before.items() if is_cut(old, now.get(name, old))]


def _matters(path: str) -> bool:
    return path.endswith((".py", ".toml", environment.FILE)) or Path(path).is_dir()


class SavedChanges:
    def __init__(self, folder: Path) -> None:
        """Make it before the file is first read, so that no save falls between the two."""
        self._folder = folder
        self._applied = self._seen = read(folder)
        self._due: float | None = None

    async def apply_each(self, client: AsyncClient) -> None:
        while True:
            folders = await asyncio.to_thread(python_files.folders, self._folder, self._seen)
            # A recursive watch would also cover virtual environments and the busy data folder.
            saves = awatch(
                *folders,
                # With a filter, a busy log file in the folder would keep it from ever timing out.
                watch_filter=None,
                debounce=300,
                step=40,
                recursive=False,
                rust_timeout=250,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            )
            try:
                async with contextlib.aclosing(saves):
                    is_new = True
                    async for noticed in saves:
                        changes = [Path(path) for _, path in noticed if _matters(path)]
                        is_saved = any(path.is_file() for path in changes)
                        await self._look(
                            client, is_touched=is_new or bool(changes), is_saved=is_saved
                        )
                        is_new = False
                        if changes and python_files.folders(self._folder, self._seen) != folders:
                            break
            except OSError as error:
                show.complain(f"Cannot watch {self._folder}: {error}")
                await asyncio.sleep(CUT_SECONDS)

    async def _look(self, client: AsyncClient, *, is_touched: bool, is_saved: bool) -> None:
        now = await asyncio.to_thread(read, self._folder) if is_touched else self._seen
        # What was refused may pass now, as when a package has been installed.
        if now != self._seen or (is_saved and self._due is None and now != self._applied):
            self._seen = now
            self._due = time.monotonic() + _ENV_SECONDS * (now.get(_ENV) != self._applied.get(_ENV))
            if cut := ", ".join(cut_short(self._applied, now)):
                self._due += CUT_SECONDS
                show.say(f"{cut} looks half saved. It is applied if it stays so for 5 s.")
        if self._due is not None and time.monotonic() >= self._due:
            self._due = None
            await self._apply(client)

    async def _apply(self, client: AsyncClient) -> None:
        began, files = time.monotonic(), self._seen
        try:
            project = await asyncio.to_thread(step_code.checked_project, self._folder)
            # If a further save has begun, the project may have been read from half of it.
            if await asyncio.to_thread(read, self._folder) != files:
                return
            # The runners read this very folder, so the code's digest could only tell of a further
            # save, which is applied in a moment.
            applied = await client.apply(project)
            self._applied = files
            show.changes(applied)
            show.say(f"Applied in {time.monotonic() - began:.1f} s.")
            await _try_again(client)
        except (Invalid, ApiError) as error:
            show.say(f"Not applied, so the last good version runs on:\n{error}")
            if _ENV in files and files[_ENV] != self._applied.get(_ENV, b""):
                show.say(f"That does not hold back the change to {environment.FILE}.")
            if isinstance(error, ApiError) and error.is_temporary:
                self._due = time.monotonic() + CUT_SECONDS


async def _try_again(client: AsyncClient) -> None:
    try:
        async for flow in client.flows():
            if is_failure(flow.reason) or (flow.held and flow.active):
                show.say(f"{flow.name} has failed, and is tried again.")
                await client.activate(flow.name)
    except ApiError as error:
        show.say(f"What has failed could not be tried again: {error}")
