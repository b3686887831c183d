"""`when`: which triggers a flow wants."""

import io
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from tidegate import variables
from tidegate.definitions import Flow
from tidegate.events import TriggerEvent
from tidegate.selectors import Request


def applies(flow: Flow, event: TriggerEvent) -> bool:
    return bool(flow.when) and event.kind in ("webhook", "url")


def skips(flow: Flow, event: TriggerEvent, body: bytes) -> bool:
    return applies(flow, event) and not matches(
        flow.when, Request(event.headers, event.query, io.BytesIO(body))
    )


def matches(when: Mapping[str, Any], request: Request) -> bool:
    """All entries must match, and a list means any."""
    return all(
        any(
            _equal(request.text(selector), one)
            for one in (wanted if isinstance(wanted, list) else [wanted])
        )
        for selector, wanted in when.items()
    )


def _equal(text: str | None, wanted: object) -> bool:
    if text is None or isinstance(wanted, str | bool):
        return text == variables.as_text(wanted)
    try:
        return bool(variables.parse("number", text) == Decimal(str(wanted)))
    except ValueError:
        return False
