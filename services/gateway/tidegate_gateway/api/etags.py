"""`ETag` and `If-Match`, which keep an edit from overwriting a change that its author never saw."""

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
    """It covers the definition alone, so runs and other flows' edits leave it as it is."""
    return f'"{hashlib.sha256(msgspec.json.encode(definition)).hexdigest()[:32]}"'


def check(if_match: str | None, what: str, *current: Flow | Schedule | None) -> None:
    """The tag of any of `current` will do. There are none if the flow does not exist."""
    if if_match is None:
        return
    # A proxy that compresses an answer marks its tag as weak.
    given = {tag.strip().removeprefix("W/") for tag in if_match.split(",")}
    if not any(given & {"*", of(one)} for one in current):
        raise HttpError(
            412,
            f"conflict: {what} has changed since you loaded it, so nothing was saved; "
            "load it again and repeat your change",
        )
