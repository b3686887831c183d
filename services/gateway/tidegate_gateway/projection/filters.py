"""Defines the one filter that lists, retries, replays, discards and erases triggers."""

from datetime import datetime
from typing import NamedTuple

from tidegate.basics import times
from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.basics.statuses import Status
from tidegate.project.definitions import Record
from tidegate.project.labels import MAX_LENGTH
from tidegate.replies import TriggerRun, TriggerStatus
from tidegate_gateway.projection import causes

# A label of this name stands for any.
ANY_LABEL = "*"
MAX_TEXT = 1000


class Filter(NamedTuple):
    """Holds what the tables can decide. Text is looked for apart, since that needs the bodies."""

    flow: str | None = None
    webhook: str | None = None
    status: Status | None = None
    since: datetime | None = None
    until: datetime | None = None
    parked: bool | None = None
    held: bool | None = None
    labels: tuple[tuple[str, str], ...] = ()
    cause: str | None = None

    def fits(self, trigger: TriggerStatus) -> bool:
        if self.webhook not in (None, trigger.webhook):
            return False
        if self.since and trigger.received_at < self.since:
            return False
        if self.until and trigger.received_at >= self.until:
            return False
        if not all(_has_label(trigger, *label) for label in self.labels):
            return False
        if self.flow is not None:
            return any(self.status in (None, run.status) for run in self.runs_of(trigger))
        if (self.parked or self.held or self.cause) and not self.runs_of(trigger):
            return False
        parked, held = any(r.parked for r in trigger.runs), any(r.held for r in trigger.runs)
        if (parked and self.parked is False) or (held and self.held is False):
            return False
        # One flow may have parked it while another has yet to take it.
        return (parked and self.status is Status.ERROR) or self.status in (None, trigger.status)

    def runs_of(self, trigger: TriggerStatus) -> list[TriggerRun]:
        """Returns the flows' entries that the filter speaks of."""
        return [
            run
            for run in trigger.runs
            if self.flow in (None, run.flow)
            and self.parked in (None, run.parked)
            and self.held in (None, run.held)
            and self.cause in (None, run.last_error and causes.of(run.last_error))
        ]


def _has_label(trigger: TriggerStatus, name: str, value: str) -> bool:
    labels = trigger.labels
    return value in labels.values() if name == ANY_LABEL else labels.get(name) == value


class Asked(Record, frozen=True):
    """Holds the filter as a query or a request's body spells it."""

    flow: str | None = None
    webhook: str | None = None
    topic: str | None = None
    status: str | None = None
    parked: bool | None = None
    held: bool | None = None
    since: str | None = None
    until: str | None = None
    label: str | list[str] | None = None
    q: str | None = None
    cause: str | None = None

    @property
    def is_private(self) -> bool:
        """What it finds would give away what a body holds."""
        return bool(self.label or self.q or self.cause)

    @property
    def narrows(self) -> bool:
        """Tells whether it asks for more than a flow."""
        names = set(Asked.__struct_fields__) - {"flow"}
        return any(getattr(self, name) not in (None, "", []) for name in names)

    def check_filled(self) -> None:
        """In an action, a value that is empty by mistake must not stand for everything."""
        empty = [name for name in Asked.__struct_fields__ if getattr(self, name) in ("", [])]
        if empty:
            raise Invalid(
                [Fault(name, "is empty; give a value, or leave it out") for name in empty]
            )

    def parsed(self, zone: str) -> Filter:
        """Raises Invalid."""
        if self.webhook and self.topic:
            raise Invalid([Fault("topic", "give either a webhook or a topic")])
        if len(self.q or "") > MAX_TEXT:
            raise Invalid([Fault("q", f"has at most {MAX_TEXT:,} characters")])
        labels = [self.label] if isinstance(self.label, str) else self.label or []
        return Filter(
            flow=self.flow,
            webhook=self.webhook or self.topic or None,
            status=status_named(self.status),
            since=_time("since", self.since, zone),
            until=_time("until", self.until, zone),
            parked=self.parked,
            held=self.held,
            labels=tuple(map(_label, labels)),
            cause=self.cause or None,
        )


def status_named(text: str | None) -> Status | None:
    if text and (name := text.upper()) not in Status.__members__:
        why = f'"{text[:50]}" is not a status{suggest(name, Status.__members__)}'
        raise Invalid([Fault("status", why)])
    return Status(text.upper()) if text else None


def _time(name: str, text: str | None, zone: str) -> datetime | None:
    try:
        # An unescaped "+" before the offset arrives as a space.
        return times.parse(text[:11] + text[11:].replace(" ", "+"), zone) if text else None
    except ValueError as error:
        raise Invalid([Fault(name, str(error))]) from None


def _label(text: str) -> tuple[str, str]:
    name, _, value = text.partition(":")
    if not (name and value):
        raise Invalid([Fault("label", "must be a name and a value, such as order:1042")])
    # Only this much of a label is stored.
    return name, value[:MAX_LENGTH]
