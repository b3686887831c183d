"""Defines the events that park a trigger, and that end its parking."""

from tidegate.model.events.event import Event
from tidegate.model.events.runs import Outcome
from tidegate.model.events.triggers import ParkedBatch, TriggerReceived


class TriggerParked(Event, frozen=True):
    """This is stored in one batch with its outcome. Its copy of the trigger outlasts retention."""

    flow: str
    flow_id: str
    queue: str
    outcome: Outcome
    trigger: TriggerReceived
    # This is true if the event was only stored again, so that older events can be purged.
    restated: bool = False
    batch: ParkedBatch | None = None

    @property
    def journals(self) -> list[int]:
        """Gives the sequences under which its flow keeps its journal, or its batch's."""
        return self.batch.journals if self.batch else [self.outcome.seq]


class ParkingEnded(Event, frozen=True):
    """The trigger was replayed or discarded, or its flow removed, as `outcome` says."""

    flow: str
    flow_id: str
    queue: str
    webhook: str | None
    outcome: Outcome
    kind: str = "webhook"
