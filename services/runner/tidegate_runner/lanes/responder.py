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

    async def respond(self, trigger: TriggerEvent, response: Response | None) -> None:
        """Only a trigger's first response counts. None asks the gateway for its ordinary one."""
        if trigger.reply_to and trigger.trigger_id not in self._responded:
            self._responded.add(trigger.trigger_id)
            subject = f"{subjects.REPLIES}.{trigger.reply_to}"
            await signals.send(self._log, subject, FlowResponded(trigger.trigger_id, response))

    async def settle(self, trigger: TriggerEvent, outcome: Outcome, step: str) -> None:
        """Responds to a sender that got nothing from the flow, once the outcome is stored."""
        if outcome.retry_at:
            return
        # The sender learns only which step failed, because the error's text is for operators.
        body = {"triggerId": outcome.id, "status": "ERROR", "error": f"{step or 'the flow'} failed"}
        await self.respond(trigger, flow_responses.build(500, {}, body) if outcome.error else None)
