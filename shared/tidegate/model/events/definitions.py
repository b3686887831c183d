"""Defines the events of the definitions stream, from which the catalog is folded."""

from datetime import datetime
from typing import Literal

from tidegate.basics.ranges import END, Range
from tidegate.model.events.event import Event, Places
from tidegate.project.definitions import Flow, General, Project, Record, Variable, Webhook


class AppliedWebhook(Record, frozen=True):
    id: str
    name: str
    path: str
    definition: Webhook
    # While no flow is attached, these are the places at which the next one will start.
    places: Places = {}
    unattached_at: datetime | None = None
    # This never shrinks, because a gateway may store into a lane just after it was removed.
    lanes: int = 1
    # A topic is kept as a webhook without a path.
    is_topic: bool = False

    def url(self, base_url: str) -> str:
        return f"{base_url}/hooks/{self.path}"


class AppliedFlow(Record, frozen=True):
    id: str
    name: str
    definition: Flow
    # The flow started from these places when it was attached to its webhook.
    places: Places = {}
    url_id: str | None = None
    # An interval counts from `anchor`. The present schedule's ticks count from `scheduled_at`.
    anchor: datetime | None = None
    scheduled_at: datetime | None = None

    def url(self, base_url: str) -> str | None:
        trigger = self.definition.url_trigger
        on = trigger and trigger.mode != "off"
        return f"{base_url}/api/flow/v1?id={self.url_id}" if on else None


class Discard(Record, frozen=True):
    """The triggers with `after < seq <= until` are dropped, for one flow or for all."""

    queue: str
    after: int
    until: int | None = None
    flow: str | None = None
    flow_id: str | None = None

    @property
    def range(self) -> Range:
        return (self.after, self.until or END)


class DefinitionsChanged(Event, frozen=True):
    """Records one apply, or one edit through the API. A null entry removes that name."""

    by: Literal["file", "api"]
    general: General | None = None
    variables: dict[str, Variable | None] = {}
    webhooks: dict[str, AppliedWebhook | None] = {}
    flows: dict[str, AppliedFlow | None] = {}
    # Each key that changed in the project file has the digest of its new value here.
    filed: dict[str, str | None] = {}
    # Where an edit through the API stays in force for such a key, this keeps the file's value.
    file: Project | None = None
    # Removed flows leave their last run times here, as their history may go before they return.
    last_runtimes: dict[str, datetime] = {}
    discards: list[Discard] = []
    # A change too large for one message is stored in the object of this name instead.
    object: str | None = None


class FlowActivated(Event, frozen=True):
    flow: str
    flow_id: str
    activated_at: datetime


class FlowDeactivated(Event, frozen=True):
    flow: str
    flow_id: str
    reason: str
    deactivated_at: datetime
    run_id: str | None = None
    trigger_id: str | None = None


class RetryRequested(Event, frozen=True):
    """Ends the wait of one trigger that is held, or that waits for a retry."""

    flow: str
    flow_id: str
    trigger_id: str
    seq: int


class WebhookDeactivated(Event, frozen=True):
    webhook: str
    webhook_id: str
    reason: str
    deactivated_at: datetime


class WebhookDeleted(Event, frozen=True):
    webhook: str
    webhook_id: str


class TriggersDiscarded(Event, frozen=True):
    discards: list[Discard]


class DiscardsForgotten(Event, frozen=True):
    """For each entry's queue and flow, the catalog drops the discards that end by its `until`."""

    discards: list[Discard]
