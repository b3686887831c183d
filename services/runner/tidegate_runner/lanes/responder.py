"""Tells the gateway where a caller waits what the flow has to say."""

from tidegate.bodies import flow_responses
from tidegate.bodies.flow_responses import Response
from tidegate.model import subjects
from tidegate.model.events import Outcome, TriggerEvent
from tidegate.store import signals
from tidegate.store.log import Log
from tidegate.store.signals import FlowResponded


class Responder:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._answered: set[str] = set()
        self._owed: list[tuple[TriggerEvent, Response | None]] = []

    async def answer(self, trigger: TriggerEvent, response: Response | None) -> None:
        """Only the first answer counts. None stands for the ordinary one."""
        if trigger.reply_to and trigger.trigger_id not in self._answered:
            self._answered.add(trigger.trigger_id)
            subject = f"{subjects.REPLIES}.{trigger.reply_to}"
            await signals.send(self._log, subject, FlowResponded(trigger.trigger_id, response))

    def note(self, trigger: TriggerEvent, outcome: Outcome, step: str) -> None:
        if not trigger.reply_to or outcome.retry_at:
            return
        # The exception's text is for operators.
        failed = {
            "triggerId": outcome.id,
            "status": "ERROR",
            "error": f"{step or 'the flow'} failed",
        }
        self._owed.append(
            (trigger, flow_responses.build(500, {}, failed) if outcome.error else None)
        )

    async def settle(self) -> None:
        """Once the outcomes are recorded, answers the callers to whom the flow said nothing."""
        owed, self._owed = self._owed, []
        for trigger, response in owed:
            await self.answer(trigger, response)
