"""Sends a flow's response to the gateway at which the trigger's sender is waiting."""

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
        self._responded: set[str] = set()
        self._owed: list[tuple[TriggerEvent, Response | None]] = []

    async def respond(self, trigger: TriggerEvent, response: Response | None) -> None:
        """Only a trigger's first response counts. None asks the gateway for its ordinary one."""
        if trigger.reply_to and trigger.trigger_id not in self._responded:
            self._responded.add(trigger.trigger_id)
            subject = f"{subjects.REPLIES}.{trigger.reply_to}"
            await signals.send(self._log, subject, FlowResponded(trigger.trigger_id, response))

    def note(self, trigger: TriggerEvent, outcome: Outcome, step: str) -> None:
        if not trigger.reply_to or outcome.retry_at:
            return
        # The sender learns only which step failed, because the error's text is for operators.
        error = f"{step or 'the flow'} failed"
        body = {"triggerId": outcome.id, "status": "ERROR", "error": error}
        self._owed.append((trigger, flow_responses.build(500, {}, body) if outcome.error else None))

    async def settle(self) -> None:
        """Responds to senders that got nothing from the flow. Call it after recording outcomes."""
        owed, self._owed = self._owed, []
        for trigger, response in owed:
            await self.respond(trigger, response)
