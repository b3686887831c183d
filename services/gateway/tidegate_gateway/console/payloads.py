"""Makes a readable preview of a stored request's body for the console."""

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
    # A multipart body has no text. Each of its parts is listed here by name and content.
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
            described = [(name, _describe(value)) for name, value in parts[:200]]
            return Preview("", described, len(parts) > 200)
    if len(body) <= _SHOWN and body.count(b"[") < 1000:
        with contextlib.suppress(ValueError, RecursionError):
            # This indents JSON without parsing its numbers, so they keep all of their digits.
            body = msgspec.json.format(body)
    text = body[:_SHOWN].decode(charsets.charset(event.content_type, body), "replace")
    return Preview(text, [], len(body) > _SHOWN)


def _describe(value: str | forms.Upload) -> str:
    if isinstance(value, str):
        return value[:1000]
    return f"{value.filename} ({len(value.content):,} bytes)"
