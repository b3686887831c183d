"""Writes a project file or an edit to the log, as one guarded event."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal

from msgspec.structs import replace

from tidegate import changes, checks, lanes, streams, subjects, templates, tokens
from tidegate.catalog import Catalog, place
from tidegate.changes import Backlog, Change
from tidegate.definitions import Flow, Project
from tidegate.events import AppliedFlow, DefinitionsChanged, Places
from tidegate.faults import Fault, Invalid
from tidegate.live_catalog import LiveCatalog
from tidegate.log import Log
from tidegate.secrets import Secrets, why_empty

Wanted = tuple[Project, dict[str, str | None]]
_READS_AT_ONCE = 64


class Applier:
    def __init__(self, log: Log, catalog: LiveCatalog, secrets: Secrets) -> None:
        self._log = log
        self._catalog = catalog
        self._secrets = secrets
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def apply_file(
        self, file: Project, *, force: bool, discard_waiting: bool, dry_run: bool = False
    ) -> list[Change]:
        """Appends even if nothing changed, because the event also reloads Python code."""
        await asyncio.to_thread(checks.check, file)
        if faults := missing_tokens(file, self._secrets):
            raise Invalid(faults)
        return await self._write(
            lambda catalog: changes.merge(catalog, file, force),
            "file",
            force,
            discard_waiting,
            dry_run,
        )

    async def edit_flow(self, name: str, flow: Flow | None, *, discard_waiting: bool) -> None:
        def want(catalog: Catalog) -> Wanted:
            project = catalog.project
            flows = {n: f for n, f in {**project.flows, name: flow}.items() if f is not None}
            edited = tokens.seal_project(replace(project, flows=flows))
            only = replace(edited, webhooks={}, flows={name: flow} if flow else {})
            if faults := missing_tokens(only, self._secrets):
                raise Invalid(faults)
            return edited, {}

        await self._write(want, "api", False, discard_waiting, dry_run=False)

    async def _write(
        self,
        want: Callable[[Catalog], Wanted],
        by: Literal["file", "api"],
        force: bool,
        discard_waiting: bool,
        dry_run: bool,
    ) -> list[Change]:
        made: list[Change] = []

        async def decide(catalog: Catalog) -> DefinitionsChanged | None:
            # In threads, so that a project of thousands of flows holds up no sender.
            wanted, filed = await asyncio.to_thread(want, catalog)
            backlog = await self._backlog(catalog, wanted)
            event = await asyncio.to_thread(
                changes.decide,
                catalog,
                wanted,
                backlog,
                datetime.now(UTC),
                force=force,
                discard_waiting=discard_waiting,
            )
            made[:] = changes.compare(catalog.project, wanted)
            return None if dry_run else replace(event, by=by, filed=filed)

        await self._catalog.change(decide)
        return made

    async def _backlog(self, catalog: Catalog, wanted: Project) -> Backlog:
        flows = changes.leaving(catalog, wanted)
        running: set[str] = set()
        places = await asyncio.gather(*(self._places(catalog, flow, running) for flow in flows))
        removed = (w for name, w in catalog.webhooks.items() if name not in wanted.webhooks)
        queues = list({q for w in removed for q in catalog.webhook_queues(w)}.union(*places))
        last = await asyncio.gather(*map(self._last, queues))
        # A delayed trigger has a subject of its own, which gets a second event once it is due.
        delayed = await self._log.counts(streams.TRIGGERS, subjects.ALL_DELAYED) if flows else {}
        pending = (subject.rpartition(".")[0] for subject, count in delayed.items() if count == 1)
        return Backlog(
            end=await self._log.end(streams.TRIGGERS),
            last=dict(zip(queues, last, strict=True)) | dict.fromkeys(pending, 1),
            running=running,
            places={flow.name: found for flow, found in zip(flows, places, strict=True)},
        )

    async def _places(self, catalog: Catalog, flow: AppliedFlow, running: set[str]) -> Places:
        places: Places = {}
        for lane in catalog.lanes(flow):
            async with self._reads:
                head = await lanes.load(self._log, lane)
            if head.open_run and head.open_run.kind == "webhook":
                running.add(flow.name)
            places |= {
                queue: place(flow, head.state, queue) for queue in catalog.queues(flow, lane)
            }
        return places

    async def _last(self, queue: str) -> int:
        async with self._reads:
            entry = await self._log.last(streams.TRIGGERS, queue)
        return entry.seq if entry else 0


def missing_tokens(project: Project, secrets: Secrets) -> list[Fault]:
    """Tokens whose secret has no value here. Their addresses could accept nothing."""
    faults = []
    for path, token in tokens.of(project).items():
        secret = templates.sole_name(token or "") or ""
        variable = project.variables.get(secret)
        if variable and secrets.value(variable) is None:
            message = f'the secret "{secret}" has no value: {why_empty(variable)}'
            faults.append(Fault(path, message))
    return faults
