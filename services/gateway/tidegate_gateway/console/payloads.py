"""Makes a stored request's body readable for the console, or says what kind of bytes it is."""

import asyncio
import codecs
import contextlib
import io
import json
import re
from typing import NamedTuple

import msgspec

from tidegate.basics.units import KIB
from tidegate.bodies import charsets, forms
from tidegate.model.events import TriggerReceived
from tidegate.store.log import Log
from tidegate.store.objects import Objects

_OF_A_BODY, _OF_A_PART = 64 * KIB, 2 * KIB
_MOST_PARTS = 200
_DEEPEST_INDENT = 16
_SIGNATURES = {
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"GIF87a": "a GIF image",
    b"GIF89a": "a GIF image",
    b"%PDF-": "a PDF document",
    b"PK\x03\x04": "a ZIP archive",
    b"\x1f\x8b": "gzip data",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s"{}\[\],:]+')


class Shown(NamedTuple):
    size: int
    # Binary content has its first bytes here, in hexadecimal.
    text: str
    # This names the kind of the content if it is no text, such as "a PNG image".
    binary: str | None = None
    cut: bool = False
    # This says how the text was decoded, unless it is plain UTF-8.
    remark: str | None = None


class Part(NamedTuple):
    name: str
    filename: str | None
    content: Shown


class Preview(NamedTuple):
    """A form has parts, and any other body is shown whole."""

    whole: Shown | None = None
    parts: list[Part] = []
    more_parts: int = 0
    # This says why a body that claims to be a form is shown whole.
    fault: str | None = None


async def preview(log: Log, event: TriggerReceived) -> Preview:
    is_form = forms.media_type(event.content_type) in (forms.MULTIPART, forms.URLENCODED)
    body = await _body(log, event, event.size if is_form else _OF_A_BODY)
    return await asyncio.to_thread(_preview, event.content_type, body, event.size)


async def part(log: Log, event: TriggerReceived, number: int) -> forms.Upload | None:
    """Parts count from 1. A field comes as a text file of its name."""
    body = await _body(log, event, event.size)
    with contextlib.suppress(forms.BadForm):
        parts = await asyncio.to_thread(forms.parts, event.content_type, io.BytesIO(body))
        return _as_file(*parts[number - 1]) if 1 <= number <= len(parts) else None
    return None


async def _body(log: Log, event: TriggerReceived, at_least: int) -> bytes:
    body = bytearray(event.body)
    if event.object:
        async for chunk in await Objects(log).open(event.object):
            body += chunk
            if len(body) >= at_least:
                break
    return bytes(body)


def _as_file(name: str, value: str | forms.Upload) -> forms.Upload:
    if isinstance(value, forms.Upload):
        return value
    try:
        content = value.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        content = forms.readable(value).encode()
    return forms.Upload(forms.safe_filename(f"{name or 'field'}.txt"), content)


def _preview(content_type: str, body: bytes, size: int) -> Preview:
    parts, fault = list[forms.Part](), None
    # curl calls whatever it sends a form, unless it is told otherwise.
    if not (body.startswith((b"{", b"[", b"<")) or _signature(body)):
        try:
            parts = forms.parts(content_type, io.BytesIO(body))
        except forms.BadForm as error:
            fault = str(error)
    if not parts:
        return Preview(_show(content_type, body[:_OF_A_BODY], size), fault=fault)
    shown = []
    for name, value in parts[:_MOST_PARTS]:
        filename, content = _as_file(name, value)
        is_file = isinstance(value, forms.Upload)
        # A field has been decoded already, whatever an XML prolog in it says.
        kind = "" if is_file else "text/plain; charset=utf-8"
        readable = _show(kind, content[:_OF_A_PART], len(content))
        shown.append(Part(forms.readable(name), filename if is_file else None, readable))
    return Preview(parts=shown, more_parts=len(parts) - len(shown))


def _signature(start: bytes) -> str | None:
    return next((kind for sign, kind in _SIGNATURES.items() if start.startswith(sign)), None)


def _show(content_type: str, start: bytes, size: int) -> Shown:
    cut = len(start) < size
    text, remark = _decode(content_type, start, cut)
    if (kind := _signature(start)) or len(_CONTROL.findall(text)) > len(text) // 100:
        return Shown(size, start[:32].hex(" "), kind or "data of an unknown kind", size > 32)
    return Shown(size, _indented(text) if _is_json(text, cut) else text, None, cut, remark)


def _decode(content_type: str, start: bytes, cut: bool) -> tuple[str, str | None]:
    charset = charsets.apparent(content_type, start)
    try:
        # The cut may go through a character.
        text = codecs.getincrementaldecoder(charset)().decode(start, final=not cut)
    except UnicodeError:
        remark = f"not valid {charset.upper()}, so shown as Windows-1252"
        return start.decode("cp1252", "replace"), remark
    return text.removeprefix("\ufeff"), None if charset == "utf-8" else charset.upper()


def _is_json(text: str, cut: bool) -> bool:
    if cut:
        return bool(re.match(r'\s*(\[\s*)*(\{\s*"|\[\s*(["-]|[\d.]+\s*,))', text))
    with contextlib.suppress(ValueError, RecursionError):
        return bool(msgspec.json.decode(text, type=msgspec.Raw))
    return False


def _indented(text: str) -> str:
    """Goes by tokens, so that it takes the start of a document and numbers keep their digits."""
    pieces, depth = list[str](), 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, _DEEPEST_INDENT)
        if token in ("{", "[", ","):
            pieces += (token, new_line)
        elif token in ("}", "]"):
            pieces += (new_line, token)
        else:
            pieces.append(": " if token == ":" else _unescaped(token))
    return "".join(pieces)


def _unescaped(token: str) -> str:
    if "\\u" in token:
        with contextlib.suppress(ValueError):
            if (plain := json.dumps(json.loads(token), ensure_ascii=False)).isprintable():
                return plain
    return token
