"""Reads a trigger's labels, by which people find it."""

from collections.abc import Mapping

from tidegate.project.selectors import Request

MAX_LABELS, MAX_LENGTH = 10, 255


def read(selectors: Mapping[str, str], request: Request) -> dict[str, str]:
    """Leaves out a label that is missing or unreadable, since that is no reason to refuse."""
    found = ((name, request.text(selector)) for name, selector in selectors.items())
    return {
        name: value[:MAX_LENGTH].encode(errors="replace").decode() for name, value in found if value
    }
