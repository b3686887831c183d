"""Writes the sentence that says why a flow has stopped, and is the only place that reads it."""

import re

from tidegate.model import keys
from tidegate.model.events import Stop

TOO_MANY_HELD = f"{keys.MAX_HELD:,} keys are held"
# Log lines and the doctor's findings quote an error after these words too.
_BEFORE_ERROR = " failed: "


def of(stop: Stop) -> str:
    also = f", and {TOO_MANY_HELD}" if stop.held else ""
    return f"trigger {stop.trigger_id}{_BEFORE_ERROR}{stop.error}{also}"


def failed_trigger(reason: str | None) -> str | None:
    """Returns the id of the trigger whose failure has stopped the flow, if one has."""
    found = re.match(r"trigger ([0-9a-f]{32}) failed", reason or "")
    return found[1] if found else None


def is_failure(reason: str | None) -> bool:
    """Tells whether a flow that is inactive for this reason has stopped by itself."""
    return reason == TOO_MANY_HELD or failed_trigger(reason) is not None


def quoted_error(text: str) -> str:
    return text.partition(_BEFORE_ERROR)[2]


def without_cause(text: str) -> str:
    """Cuts the quoted error off the end of the text."""
    start, words, _ = text.partition(_BEFORE_ERROR)
    return start + words.removesuffix(": ")
