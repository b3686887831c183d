"""Checks `If-Match`, which keeps an edit from overwriting a change that its author never saw."""

import hashlib
from typing import Annotated

import msgspec
from litestar.params import HeaderParameter

from tidegate.project.definitions import Flow, Schedule
from tidegate_gateway.http.problems import HttpError

IfMatch = Annotated[
    str | None,
    HeaderParameter(name="If-Match", description="The `ETag` that was read; 412 if it is stale"),
]


def of(definition: Flow | Schedule | None) -> str:
    """Hashes only the definition, so that runs and edits of other flows do not change the tag."""
    return f'"{hashlib.sha256(msgspec.json.encode(definition)).hexdigest()[:32]}"'


def check(if_match: str | None, what: str, *current: Flow | Schedule | None) -> None:
    """Accepts the tag of any of `current`, which is empty if the flow does not exist."""
    if if_match is None:
        return
    # A proxy that compresses a reply marks its tag as weak.
    given = {tag.strip().removeprefix("W/") for tag in if_match.split(",")}
    if not any(given & {"*", of(one)} for one in current):
        raise HttpError(
            412,
            f"conflict: {what} has changed since you loaded it, so nothing was saved; "
            "load it again and repeat your change",
        )
