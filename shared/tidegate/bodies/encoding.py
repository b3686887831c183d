"""Encodes the bodies that Tidegate sends, as their Content-Type says."""

from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import msgspec

from tidegate.bodies import charsets, forms


def encode(body: Any, content_type: str) -> tuple[str, bytes]:
    """Returns the content type and bytes to send. Anything but text goes as a form or JSON."""
    if isinstance(body, str):
        content_type = content_type or "text/plain; charset=utf-8"
        # Where the Content-Type names no charset, a reader follows an XML prolog.
        charset = charsets.declared(content_type, body[:512].encode(errors="replace"))
        return content_type, _in_charset(body, charset)
    kind = forms.media_type(content_type)
    if kind not in (forms.URLENCODED, forms.MULTIPART):
        content_type = content_type or "application/json"
        return content_type, encode_text(as_json(body), content_type)
    if not isinstance(body, dict):
        raise ValueError(f"a body of the type {kind} must be a table or text")
    fields = [field for name, value in body.items() for field in _fields(str(name), value)]
    if kind == forms.MULTIPART:
        if forms.charset(content_type) != "utf-8":
            raise ValueError(f"a table is sent as {kind} only in UTF-8")
        return forms.encode((name, _part(value)) for name, value in fields)
    return content_type, encode_form(fields, content_type)


def encode_form(fields: Iterable[tuple[str, Any]], content_type: str) -> bytes:
    quoted = partial(form_text, content_type=content_type)
    return "&".join(f"{quoted(name)}={quoted(as_text(value))}" for name, value in fields).encode()


def encode_text(text: str, content_type: str) -> bytes:
    return _in_charset(text, forms.declared_charset(content_type))


def _in_charset(text: str, charset: str) -> bytes:
    if charset and not forms.known_charset(charset, ""):
        raise ValueError(f'the body is declared in an unknown charset, "{charset}"')
    try:
        return forms.readable(text).encode(charset or "utf-8")
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise ValueError(
            f"the body holds {character!r} (U+{ord(character):04X}), which its declared charset "
            f"{charset} does not have"
        ) from None


def form_text(text: str, content_type: str) -> str:
    return quote_plus(encode_text(text, content_type))


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A form is flat, so nested values get the names that PHP, Rails and Stripe read."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(f"{name}[{key}]", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            nested = isinstance(item, dict | list | tuple)
            yield from _fields(f"{name}[{index}]" if nested else name, item)
    else:
        yield name, value


def _part(value: Any) -> str | forms.Upload:
    if isinstance(value, Path):
        return forms.Upload(value.name, value.read_bytes())
    return as_text(value)


class Digits(Decimal):
    """A number that is written out as it was read, where a Decimal would turn 0.0000001 to 1E-7."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def number(text: str) -> Decimal:
    return plain if str(plain := Decimal(text)) == text else Digits(text)


def _other(value: object) -> object:
    return msgspec.Raw(str(value)) if isinstance(value, Digits) else str(value)


_json = msgspec.json.Encoder(decimal_format="number", enc_hook=_other)


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, date):
        return value.isoformat()
    return str(value) if isinstance(value, str | Path) else as_json(value)


def as_json(value: Any) -> str:
    return _json.encode(value).decode()
