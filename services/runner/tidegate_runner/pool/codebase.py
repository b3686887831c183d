"""Keeps the runner's copies of the project's Python code, and knows which one each flow runs."""

import asyncio
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import NamedTuple

import msgspec

from tidegate.project import python_files
from tidegate.project.definitions import Variable
from tidegate.project.secrets import names_in_environment
from tidegate.steps import own_modules
from tidegate.steps.project_imports import PackedCode
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.troubles import RETRY_PAUSE, Holdup, Trouble


class Code:
    """Holds the Python files as they were at one moment, in a nameless file that workers share."""

    def __init__(self, project: Path) -> None:
        self._project = project
        # Links are resolved now, so pointing one at a new release takes effect with the next copy.
        self._release = Path(os.path.realpath(project))
        files = python_files.read(self._release)
        self.digest = python_files.digest(files)
        self.descriptor = nameless_file()
        weakref.finalize(self, os.close, self.descriptor)
        with open(self.descriptor, "wb", closefd=False) as file:
            file.write(msgspec.msgpack.encode(PackedCode(files, own_modules.names())))

    @property
    def folder(self) -> Path:
        """Steps run in the copied release, or in the project if a deployment has deleted that."""
        return self._release if self._release.is_dir() else self._project

    def is_like(self, other: "Code") -> bool:
        return (self.digest, self._release) == (other.digest, other._release)


def nameless_file() -> int:
    if sys.platform == "linux":
        # The file is in memory, so that a full disk keeps no step from running.
        return os.memfd_create("tidegate")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Loadout(NamedTuple):
    """A worker is started with these, and they decide which flows it may run."""

    code: Code
    # This was the catalog's revision at the start. A flow reloaded later needs a newer worker.
    revision: int
    # These environment variables hold secrets, so the worker must not see them.
    hidden: frozenset[str]

    def covers(self, other: "Loadout") -> bool:
        return self.code is other.code and self.revision >= other.revision


class Codebase:
    def __init__(self, project: Path, catalog: LiveCatalog) -> None:
        self._project = project
        self._catalog = catalog
        self._by_revision: dict[int, Code] = {}
        self._reading = asyncio.Lock()
        self._secrets: frozenset[Variable] = frozenset()
        self._hidden: frozenset[str] = frozenset()

    async def catch_up(self) -> Code:
        """Copies the code if an apply or activation asks for it. Returns the last apply's copy."""
        async with self._reading:
            while True:
                catalog, held = self._catalog.current, self._by_revision
                needed = {catalog.code_revision, *catalog.reloads.values()}
                if needed <= held.keys():
                    self._by_revision = {revision: held[revision] for revision in needed}
                    return held[catalog.code_revision]
                code = await self._read_persistently()
                # Flows with the same code share their workers.
                code = next(filter(code.is_like, held.values()), code)
                self._by_revision = dict.fromkeys(needed, code) | held

    async def _read_persistently(self) -> Code:
        with Holdup() as holdup:
            while True:
                try:
                    return await self.read()
                except OSError as error:
                    what, advice = "cannot read the project's code", "look at the project's folder"
                    holdup.set(Trouble(what, str(error), advice, holds_triggers=True))
                await asyncio.sleep(RETRY_PAUSE)

    async def read(self) -> Code:
        return await asyncio.to_thread(Code, self._project)

    def loadout(self, flow_id: str | None) -> Loadout | None:
        """Returns None until `catch_up` has copied the code. No flow means the last apply's."""
        catalog = self._catalog.current
        code = self._by_revision.get(catalog.code_revision_of(flow_id))
        return Loadout(code, catalog.revision, self._hidden_now()) if code else None

    def suits(self, loadout: Loadout, flow_id: str | None) -> bool:
        revision = self._catalog.current.code_revision_of(flow_id)
        return (
            loadout.revision >= revision
            and loadout.code is self._by_revision.get(revision)
            and loadout.hidden is self._hidden_now()
        )

    def suits_any(self, loadout: Loadout) -> bool:
        flows = self._catalog.current.reloads
        return self.suits(loadout, None) or any(self.suits(loadout, flow) for flow in flows)

    def _hidden_now(self) -> frozenset[str]:
        """Returns the same object while the names are unchanged, so `is` can compare them."""
        if (secrets := self._catalog.current.secrets) is not self._secrets:
            self._secrets = secrets
            if (hidden := names_in_environment(secrets)) != self._hidden:
                self._hidden = hidden
        return self._hidden
