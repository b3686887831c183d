"""Writes a project file or an edit to the log, as one guarded event."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime
from itertools import compress

from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.basics.batches import in_batches
from tidegate.basics.errors import Invalid
from tidegate.model import affected, changes, objections, subjects
from tidegate.model.affected import QueueState, WaitedIn
from tidegate.model.catalog import Catalog
from tidegate.model.changes import Change
from tidegate.model.events import AppliedFlow, DefinitionsChanged, Discard, Places
from tidegate.model.merge import Merged, merge
from tidegate.model.subjects import Lane
from tidegate.project import checks, local_values, tokens
from tidegate.project.definitions import DELIVERIES, Project
from tidegate.project.secrets import Secrets
from tidegate.store import lanes, outbox, parking, partly_done, pauses, streams, ticks
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses
from tidegate.store.waiting import delayed, first_within, with_a_past

_READS_AT_ONCE = 64
_PAUSE_REMOVED = "an apply removed what it was paused for"


class Applier:
    def __init__(
        self, log: Log, catalog: LiveCatalog, secrets: Secrets, paused: OpenPauses
    ) -> None:
        self._log = log
        self._paused = paused
        self._catalog = catalog
        self._secrets = secrets
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def apply_file(
        self,
        file: Project,
        try_out: Callable[[Project], Awaitable[None]] | None = None,
        /,
        *,
        force: bool,
        discard_waiting: bool,
        dry_run: bool = False,
    ) -> list[Change]:
        """Appends an event even if nothing changed, because the event also reloads Python code.

        `try_out` gets the project that would be in force, and refuses it by raising.
        """
        await asyncio.to_thread(checks.check, file)
        if faults := local_values.faults(file, self._secrets):
            raise Invalid(faults)

        def want(catalog: Catalog) -> Merged:
            return merge(catalog, file, force)

        if try_out:
            # Trying the code out can take long, so it is done before the queues are read.
            catalog = await self._catalog.catch_up()
            wanted = (await asyncio.to_thread(want, catalog)).project
            # Another project's file is refused below, with a better error than "code is missing".
            if force or not objections.foreign(catalog, file, wanted):
                await try_out(wanted)
        return await self._write(want, file, force, discard_waiting, dry_run)

    async def edit(
        self,
        change: Callable[[Project], Project],
        *,
        force: bool = False,
        discard_waiting: bool = False,
    ) -> None:
        """Applies an edit from the API to the newest definitions, again after each conflict."""

        def want(catalog: Catalog) -> Merged:
            before = catalog.project
            edited = tokens.seal_project(change(before))
            known = local_values.faults(before, self._secrets)
            if faults := [f for f in local_values.faults(edited, self._secrets) if f not in known]:
                raise Invalid(faults)
            return Merged(edited, {})

        await self._write(want, None, force, discard_waiting, dry_run=False)

    async def _write(
        self,
        want: Callable[[Catalog], Merged],
        file: Project | None,
        force: bool,
        discard_waiting: bool,
        dry_run: bool,
    ) -> list[Change]:
        made: list[Change] = []
        removed: list[WaitedIn] = []
        rescheduled: list[tuple[Catalog, AppliedFlow, datetime]] = []

        async def decide(catalog: Catalog) -> DefinitionsChanged | None:
            # This work runs in threads, so that thousands of flows hold up no sender.
            wanted, filed, unlike = await asyncio.to_thread(want, catalog)
            # Partly done triggers can be many, and `force` by itself keeps them as they are.
            state = await self._queue_state(
                catalog, wanted, heeds_steps=discard_waiting or not force
            )
            now = wall_clock.now()
            event = await asyncio.to_thread(
                changes.decide,
                catalog,
                wanted,
                state,
                now,
                force=force,
                discard_waiting=discard_waiting,
                objections=objections.foreign(catalog, file, wanted) if file else (),
            )
            if discard_waiting and not dry_run:
                removed[:] = affected.removed_pauses(catalog, wanted)
                # Were this left until afterwards, a crash would let these triggers go on.
                await self._drop_paused(removed)
            made[:] = changes.compare(catalog.project, wanted)
            if file:
                event = replace(event, by="file", filed=filed, file=unlike)
            if dry_run:
                return None
            rescheduled[:] = ((catalog, flow, now) for flow in affected.rescheduled(catalog, event))
            return event

        await self._catalog.change(decide)
        await self._drop_paused(removed)
        for some in in_batches(rescheduled, lambda _: 0, _READS_AT_ONCE):
            await asyncio.gather(*(ticks.skip_missed(self._log, *one) for one in some))
        return made

    async def _drop_paused(self, removed: list[WaitedIn]) -> None:
        for place in removed:
            await self._paused.catch_up()
            for flow_id, seqs in self._paused.within(place).items():
                await pauses.discard(self._log, self._paused, flow_id, seqs, _PAUSE_REMOVED)

    async def _queue_state(
        self, catalog: Catalog, wanted: Project, *, heeds_steps: bool
    ) -> QueueState:
        whole = affected.reordered(catalog, wanted)
        whole += (w for name, w in catalog.webhooks.items() if name not in wanted.sources)
        flows = {flow.name: flow for flow in affected.leaving(catalog, wanted)}
        flows |= {flow.name: flow for webhook in whole for flow in catalog.attached(webhook)}
        # The end is read first, so that every trigger up to it is seen before it can be dropped.
        end = await self._log.end(streams.TRIGGERS)
        waiting: set[tuple[str | None, str]] = set()
        places: dict[str, Places] = {name: {} for name in flows}
        ahead: dict[str, Places] = {}
        running, with_journals = set[str](), set[str]()
        woken: list[Discard] = []
        has_woken = bool(flows) and bool(
            await self._log.last(streams.TRIGGERS, subjects.SETTLED)
            or await pauses.last_repeated(self._log)
        )
        last_runtimes: dict[str, datetime] = {}

        async def look(flow: AppliedFlow, lane: Lane) -> None:
            async with self._reads:
                head = (ledger := await lanes.ledger(self._log, lane)).head
                async for started, *_ in lanes.open_runs(self._log, ledger):
                    if started.kind in DELIVERIES:
                        running.add(flow.name)
                        break
                fed = (
                    keys for q, keys in ledger.keys.items() if subjects.queue_kind(q) == "webhook"
                )
                has_failed = any(key.failure for keys in fed for key in keys.values())
                if has_failed and await self._log.last(
                    streams.RUNS, subjects.kept_journal(flow.id, "*")
                ):
                    with_journals.add(flow.name)
                if head.state.last_runtime:
                    last_runtimes[flow.name] = head.state.last_runtime
                for queue in catalog.queues(flow, lane):
                    left = catalog.waiting(flow, head.state, queue)
                    places[flow.name][queue] = left[0][0]
                    if (finished := head.state.finished.get(queue, 0)) > left[0][0]:
                        ahead.setdefault(flow.name, {})[queue] = finished
                    # Ticks do not count: no sender was promised one, and one is often waiting.
                    promised = subjects.queue_kind(queue) != "ticks"
                    if promised and await first_within(self._log, queue, left):
                        waiting.add((flow.name, queue))
                        if has_woken and subjects.queue_kind(queue) == "webhook":
                            async for seq, one in with_a_past(
                                self._log, catalog, flow, ledger, queue
                            ):
                                if one.woken_at:
                                    woken.append(Discard(queue, seq - 1, seq, flow.name, flow.id))

        await asyncio.gather(*(look(f, lane) for f in flows.values() for lane in catalog.lanes(f)))
        for webhook in (*whole, *affected.only_awaited(catalog, wanted)):
            for queue in () if catalog.attached(webhook) else catalog.webhook_queues(webhook):
                if await first_within(self._log, queue, catalog.unclaimed(webhook, queue)):
                    waiting.add((None, queue))
        # Delayed and parked triggers cost a read each, and only a flow's removal strands them.
        removes = catalog.flows.keys() - wanted.flows.keys()
        for find in (delayed, parking.parked) if removes else ():
            async for entry in find(self._log, catalog):
                owner = catalog.flows_by_id[subjects.queue_owner(entry.subject)]
                waiting.add((owner.name, entry.subject.rpartition(".")[0]))
        removed = affected.removed_pauses(catalog, wanted)
        changed = (
            await asyncio.to_thread(affected.changed_steps, catalog, wanted) if heeds_steps else []
        )
        if removed or any(steps.kept_pauses for _, steps in changed):
            await pauses.up_to_date(self._log, self._paused)
            await self._paused.forget_purged()
        counts = ((one, sum(map(len, self._paused.within(one).values()))) for one in removed)
        paused = {one: count for one, count in counts if count}
        # The queues are read after the pauses, so that a trigger that wakes meanwhile is seen.
        begun = [await partly_done.look(self._log, catalog, self._paused, *one) for one in changed]
        stranding = removes | affected.with_a_new_key(catalog, wanted)
        saved = await self._log.counts(streams.RUNS, subjects.ALL_STATES) if stranding else {}
        savers = set(map(subjects.queue_owner, saved))
        with_state = [name for name in sorted(stranding) if catalog.flows[name].id in savers]
        gone_topics = catalog.topics.keys() - wanted.topics.keys()
        # A cycle that commits meanwhile is seen in the outbox, which is therefore read later.
        emitters = list(affected.emitters(catalog, wanted))
        busy = await asyncio.gather(*(self._is_in_a_cycle(catalog, flow) for _, flow in emitters))
        emitting = [(topic, flow.name) for topic, flow in compress(emitters, busy)]
        awaiting = gone_topics & await outbox.topics_awaited(self._log) if gone_topics else ()
        return QueueState(
            end,
            waiting,
            places,
            running=running,
            last_runtimes=last_runtimes,
            ahead=ahead,
            paused=paused,
            woken=woken,
            with_state=with_state,
            with_journals=with_journals,
            awaiting_events=awaiting,
            emitting=emitting,
            partly_done=begun,
        )

    async def _is_in_a_cycle(self, catalog: Catalog, flow: AppliedFlow) -> bool:
        async with self._reads:
            return any([(await lanes.ledger(self._log, lane)).runs for lane in catalog.lanes(flow)])
