"""A stored request, made readable."""

import contextlib
import io
from typing import NamedTuple

import msgspec

from tidegate.basics.units import KIB, MIB
from tidegate.bodies import charsets, forms
from tidegate.model.events import TriggerReceived
from tidegate.store.log import Log
from tidegate.store.objects import Objects

_SHOWN = 64 * KIB
_PARSED = 4 * MIB


class Preview(NamedTuple):
    text: str
    # For a multipart body: each part's name and what it holds.
    parts: list[tuple[str, str]]
    cut: bool


async def preview(log: Log, event: TriggerReceived) -> Preview:
    body = event.body
    if event.object:
        async for chunk in await Objects(log).open(event.object):
            if len(body := body + chunk) >= _PARSED:
                break
    if forms.media_type(event.content_type) == forms.MULTIPART:
        with contextlib.suppress(forms.BadForm):
            parts = forms.parts(event.content_type, io.BytesIO(body))
            return Preview(
                "", [(name, _describe(value)) for name, value in parts[:200]], len(parts) > 200
            )
    with contextlib.suppress(ValueError, RecursionError):
        # It indents without parsing numbers, which so keep their digits.
        body = (
            msgspec.json.format(body) if len(body) <= _SHOWN and body.count(b"[") < 1000 else body
        )
    return Preview(
        body[:_SHOWN].decode(charsets.charset(event.content_type, body), "replace"),
        [],
        len(body) > _SHOWN,
    )


def _describe(value: str | forms.Upload) -> str:
    return (
        value[:1000]
        if isinstance(value, str)
        else f"{value.filename} ({len(value.content):,} bytes)"
    )
