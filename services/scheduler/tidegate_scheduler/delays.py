"""Moves each delayed trigger into its flow's queue when it is due."""

from functools import partial

from msgspec.structs import asdict

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import DelayEnded, RunDue, TriggerReceived
from tidegate.store import signals, streams, waiting
from tidegate.store.errors import Conflict
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.troubles import Holdup, Trouble, persist
from tidegate_scheduler.agenda import Agenda

_RETRY_SECONDS = 1.0


class Delays:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog
        self._agenda = Agenda()

    async def learn(self) -> None:
        async for entries, _ in self._log.follow(streams.TRIGGERS, 0, 1000, subjects.ALL_DELAYED):
            for entry in entries:
                event = entry.decode()
                if isinstance(event, TriggerReceived) and event.due_at:
                    self._agenda.put(entry.subject, event.due_at.timestamp())
                elif isinstance(event, Unreadable):
                    cause = f"event {entry.seq} on {entry.subject} cannot be read: {event.cause}"
                    advice = "see the docs on a damaged log"
                    Holdup().set(Trouble("cannot release a delayed trigger", cause, advice))
                else:
                    self._agenda.drop(entry.subject)

    async def release_forever(self) -> None:
        while True:
            subject = await self._agenda.next_due()
            try:
                await persist("release a delayed trigger", partial(self._release, subject))
            except Conflict:
                self._agenda.put(subject, wall_clock.seconds() + _RETRY_SECONDS)

    async def _release(self, subject: str) -> None:
        entry = await self._log.last(streams.TRIGGERS, subject)
        trigger = entry and entry.decode()
        if entry is None or not isinstance(trigger, TriggerReceived):
            return
        if waiting.still_wanted(await self._catalog.catch_up(), entry):
            queue = subjects.call_queue(subjects.queue_owner(subject))
            await self._log.append_together(
                (subject, DelayEnded(trigger.trigger_id), entry.seq),
                (queue, RunDue(**asdict(trigger)), None),
            )
            await signals.wake(self._log, queue)
