"""Selectors such as `header:X-Id` or `json:item.sku`, which pick one value from a request."""

import codecs
import re
from functools import cached_property, lru_cache
from typing import IO, Any, NamedTuple

import msgspec
from msgspec import Raw

from tidegate import forms
from tidegate.faults import suggest
from tidegate.forms import Upload
from tidegate.secrets import is_secret_header

SOURCES = ("body", "header", "parameter", "parameterFile", "json")
MAX_DEPTH = 64

_KEY = re.compile(r"(?:\\.|[^.\\\[])+")
_PATH = re.compile(rf"(?:{_KEY.pattern}|\[\d+\])(?:\.{_KEY.pattern}|\[\d+\])*")
_ESCAPE = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)
_PAIR = re.compile(rb"[\w%+.-][\w%+.\[\]-]*=")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_list = msgspec.json.Decoder(list[Raw])
_table = msgspec.json.Decoder(dict[str, Raw])


class Selector(NamedTuple):
    source: str
    name: str = ""
    path: tuple[str, ...] = ()


class Json(NamedTuple):
    """A JSON value as it was written, so that numbers keep their digits."""

    raw: bytes

    @property
    def text(self) -> str:
        """A string's content, and any other value's JSON."""
        try:
            quoted = self.raw.startswith(b'"')
            return msgspec.json.decode(self.raw, type=str) if quoted else self.raw.decode()
        except ValueError:
            raise ValueError("is not valid UTF-8") from None


Found = str | bytes | Upload | Json


@lru_cache(maxsize=4096)
def parse(text: str) -> Selector:
    source, _, name = text.partition(":")
    if source not in SOURCES or bool(name) == (source == "body"):
        raise ValueError(
            f'"{text}" must be body, header:NAME, parameter:NAME, parameterFile:NAME or json:PATH'
            + ("" if source in SOURCES else suggest(source, SOURCES))
        )
    if source == "header" and is_secret_header(name.strip().lower()):
        raise ValueError(f"the header {name} may carry a secret, so it is never stored")
    if source != "json":
        return Selector(source, name.strip().lower() if source == "header" else name)
    if not _PATH.fullmatch(name):
        raise ValueError(f'"{text}" must have a path such as item.sku or items[0].sku')
    keys = [m[1] or m[0] for m in re.finditer(rf"\[(\d+)\]|{_KEY.pattern}", name)]
    if re.search(r'["\x00-\x1f]|\\\\', name):
        raise ValueError(f"{text!r} has a quote, backslash or control character in a key")
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"a path has at most {MAX_DEPTH} parts")
    return Selector(source, name, tuple(re.sub(r"\\(.)", r"\1", key) for key in keys))


def valid_json(data: bytes) -> Raw:
    """Checks the syntax without building the values, which for a large body is slow."""
    # JavaScript leaves half an emoji where it cuts a string, and msgspec refuses that.
    if _SURROGATE.search(data):
        data = _ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=Raw)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def members(value: Json) -> dict[str, Json]:
    return {key: Json(bytes(raw)) for key, raw in _table.decode(value.raw).items()}


class Request:
    """A request as selectors see it. Each part is parsed once, and only if it is asked for."""

    def __init__(
        self, headers: list[tuple[str, str]], query: str, body: IO[bytes], *, contents: bool = True
    ) -> None:
        self._headers = dict(reversed(headers))
        self._query = query
        self._body = body
        self._contents = contents
        self.content_type = self._headers.get("content-type", "")

    @cached_property
    def body(self) -> bytes:
        self._body.seek(0)
        return self._body.read()

    @cached_property
    def parts(self) -> list[forms.Part]:
        return forms.parts(self.content_type, self._body, contents=self._contents)

    @cached_property
    def parameters(self) -> dict[str, str | Upload]:
        """The first value of each, from the query and then from the form."""
        return dict(reversed([*forms.pairs(self._query), *self.parts]))

    @cached_property
    def _document(self) -> Raw | None:
        if self._is_form():
            return None
        data, encoding = self.body, forms.charset(self.content_type)
        try:
            data = data if encoding == "utf-8" else data.decode(encoding).encode()
            return valid_json(data) if data.strip() else None
        except ValueError as error:
            raise ValueError(f"the body is not JSON ({error})") from None

    def _is_form(self) -> bool:
        """`curl -d` labels JSON as a form too, so that label alone does not tell."""
        kind = forms.media_type(self.content_type)
        return kind == forms.MULTIPART or (
            kind == forms.URLENCODED and bool(_PAIR.match(self.body))
        )

    def text(self, selector: str) -> str | None:
        """For comparing: None also if the body is malformed or the value is a file."""
        try:
            found = self.select(parse(selector))
            if isinstance(found, bytes):
                return forms.decode(found, "utf-8")
            return (
                found.text if isinstance(found, Json) else found if isinstance(found, str) else None
            )
        except ValueError:
            return None

    def select(self, selector: Selector) -> Found | None:
        """None if it is absent or JSON's null. Raises ValueError if the body is malformed."""
        match selector.source:
            case "body":
                return self.body
            case "header":
                return self._headers.get(selector.name)
            case "parameter":
                return self.parameters.get(selector.name)
            case "parameterFile":
                return next((value for name, value in self.parts if name == selector.name), None)
        value = self._document
        for key in selector.path:
            value = None if value is None else _child(value, key)
        return None if value is None or bytes(value) == b"null" else Json(bytes(value))


def _child(value: Raw, key: str) -> Raw | None:
    opening = bytes(memoryview(value)[:1])
    if opening == b"{":
        child: Raw = _member(key).decode(value).value
        return child or None
    if opening == b"[" and key.isascii() and key.isdecimal():
        items = _list.decode(value)
        return items[int(key)] if int(key) < len(items) else None
    return None


@lru_cache(maxsize=4096)
def _member(key: str) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(
        msgspec.defstruct("Member", [("value", Raw, Raw())], rename={"value": key})
    )
