"""Decides whether a trigger matches a flow's `when` filter."""

import io
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from tidegate.bodies import encoding
from tidegate.model.events import TriggerEvent
from tidegate.project import variables
from tidegate.project.definitions import DELIVERIES, Flow
from tidegate.project.selectors import Request
from tidegate.steps.errors import BadInput


def applies(flow: Flow, event: TriggerEvent) -> bool:
    """A trigger that has been paused has passed the filter before."""
    resumes = event.past is not None and event.past.pause is not None
    return bool(flow.when) and event.kind in (*DELIVERIES, "url") and not resumes


def verdict(flow: Flow, event: TriggerEvent, body: bytes) -> bool | None:
    """Gives None for a request that cannot be read, whose cycle fails and names the cause."""
    try:
        return passes(flow, event, body)
    except BadInput:
        return None


def passes(flow: Flow, event: TriggerEvent, body: bytes) -> bool:
    """Raises BadInput."""
    if not applies(flow, event):
        return True
    return matches(flow.when, Request(event.headers, event.query, io.BytesIO(body)))


def matches(when: Mapping[str, Any], request: Request) -> bool:
    """All entries must match. Raises BadInput if the result depends on an unreadable one."""
    unread = []
    for selector, wanted in when.items():
        try:
            if not _is_among(wanted if isinstance(wanted, list) else [wanted], selector, request):
                return False
        except ValueError as error:
            unread.append(f"`when` cannot read {selector}: {error}")
    if unread:
        raise BadInput(unread[0])
    return True


def _is_among(wanted: list[object], selector: str, request: Request) -> bool:
    if any(request.withheld(selector, encoding.as_text(one)) for one in wanted):
        return True
    text = request.read(selector)
    return any(_equal(text, one) for one in wanted)


def _equal(text: str | None, wanted: object) -> bool:
    if text is None or isinstance(wanted, str | bool):
        return text == encoding.as_text(wanted)
    try:
        return bool(variables.parse("number", text) == Decimal(str(wanted)))
    except ValueError:
        return False
