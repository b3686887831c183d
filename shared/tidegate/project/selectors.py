"""Picks one value from a request by a selector such as `header:X-Id` or `json:item.sku`."""

import contextlib
import hashlib
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import IO, NamedTuple

import msgspec
from propcache import cached_property

from tidegate.basics.errors import suggest
from tidegate.bodies import charsets, forms
from tidegate.bodies.forms import Upload
from tidegate.bodies.json_documents import Document
from tidegate.project.secrets import is_secret_header

SOURCES = ("body", "header", "parameter", "parameterFile", "json")
MAX_DEPTH = 64
# When a value is not stored because it holds a secret, this header keeps its `fingerprint`.
WITHHELD = "tidegate-withheld"

_KEY = re.compile(r"(?:\\.|[^.\\\[])+")
_PATH = re.compile(rf"(?:{_KEY.pattern}|\[\d+\])(?:\.{_KEY.pattern}|\[\d+\])*")
# A form starts with a name and "=", or is one bare word. JSON and XML, even URL-encoded, do not.
_LIKE_A_FORM = re.compile(rb"""(?!\s*\[|%7[Bb]|%5[Bb])[^\0{"'<=]{1,500}=|\w{1,500}\s*\Z""")


class Selector(NamedTuple):
    source: str
    name: str = ""
    path: tuple[str, ...] = ()


class Json(NamedTuple):
    """Keeps a JSON value as it was written, so that numbers keep their digits."""

    raw: bytes

    @property
    def text(self) -> str:
        """Returns the content of a string, or the JSON text of any other value."""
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


def joined(parts: Sequence[str | None]) -> str | None:
    """Returns a key's value. Several parts make a JSON array, so that no two keys look alike."""
    if not any(parts):
        return None
    texts = [part or "" for part in parts]
    return texts[0] if len(texts) == 1 else json.dumps(texts, ensure_ascii=False)


def typed_key(text: str, count: int) -> str | None:
    """Returns the value of a key with `count` parts that a person has typed. Raises ValueError."""
    if count == 1:
        return text
    with contextlib.suppress(ValueError, RecursionError):
        parts = json.loads(text, parse_int=str, parse_float=str)
        if isinstance(parts, list) and len(parts) == count:
            return joined([p if p is None or isinstance(p, str) else json.dumps(p) for p in parts])
    raise ValueError(f"the key has {count} parts, so give them as a JSON array")


def fingerprint(selector: Selector, value: str) -> str:
    text = f"{selector.source}:{selector.name}={value}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


class Request:
    """Lets selectors read a request. Each part is parsed once, and only if it is asked for."""

    def __init__(
        self, headers: list[tuple[str, str]], query: str, body: IO[bytes], *, contents: bool = True
    ) -> None:
        self._headers = dict(reversed(headers))
        self._all_headers = headers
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
        """Holds the first value of each parameter. The query wins over the form."""
        return dict(reversed(self.parts)) | self._in_query

    @cached_property
    def _in_query(self) -> dict[str, str]:
        return dict(reversed(forms.pairs(self._query)))

    @cached_property
    def _is_form(self) -> bool:
        """Looks at the body as well as its type, because `curl -d` labels JSON as a form."""
        kind = forms.media_type(self.content_type)
        if kind != forms.URLENCODED:
            return kind == forms.MULTIPART
        return bool(_LIKE_A_FORM.match(charsets.as_utf8(self.content_type, self.body)))

    @cached_property
    def payload(self) -> str | None:
        """Holds a form's only field if it is `payload`, where GitHub and Slack put JSON."""
        if self._is_form:
            match [part for part in self.parts if isinstance(part[1], str)]:
                case [("payload", str(value))]:
                    return value
        return None

    @cached_property
    def _document(self) -> Document | None:
        """Holds the parsed JSON, or None for an empty body or a form without `payload`."""
        if self.payload is not None:
            label, data = "the form's payload", self.payload.encode(errors="surrogateescape")
        elif self._is_form:
            return None
        else:
            label, data = "the body", charsets.as_utf8(self.content_type, self.body)
        try:
            return Document(data) if data and not data.isspace() else None
        except ValueError as error:
            raise ValueError(f"{label} is not JSON ({error})") from None

    @cached_property
    def _legible_document(self) -> Document | None:
        if self.payload is not None:
            self.legible(self.payload)
        elif not self._is_form and not self.body.isascii():
            charsets.check(self.content_type, self.body)
        return self._document

    def legible(self, value: str) -> str:
        """Returns the value, or raises ValueError if it had bytes that do not fit the charset."""
        if not forms.is_readable(value):
            if value in (text for _, text in forms.pairs(self._query)):
                raise ValueError("is not valid UTF-8, as a query must be")
            encoding = forms.charset(self.content_type).upper()
            raise ValueError(f"is not valid {encoding}; name its charset in the Content-Type")
        return value

    def as_text(self, found: str | bytes | Json) -> str:
        if isinstance(found, bytes):
            return charsets.decode(self.content_type, found)
        return found.text if isinstance(found, Json) else self.legible(found)

    def read(self, selector: str) -> str | None:
        """Returns the text, or None if it is absent or a file. Bad input raises ValueError."""
        found = self.select(parse(selector))
        return None if found is None or isinstance(found, Upload) else self.as_text(found)

    def text(self, selector: str) -> str | None:
        try:
            return self.read(selector)
        except ValueError:
            return None

    def key(self, texts: Sequence[str]) -> str | None:
        return joined([self.key_part(text) for text in texts])

    def key_part(self, text: str) -> str | None:
        """Works like `read`, but tolerates stray bytes, as a key only tells deliveries apart."""
        selector = parse(text)
        found = _at(self._document, selector) if selector.path else self.select(selector)
        if isinstance(found, bytes):
            return forms.decode(found, "utf-8")
        return found.text if isinstance(found, Json) else found if isinstance(found, str) else None

    def withheld(self, selector: str, value: str) -> bool:
        """Tells whether this value was sent, but not stored because it holds a secret."""
        if WITHHELD not in self._headers or parse(selector).source not in ("header", "parameter"):
            return False
        return (WITHHELD, fingerprint(parse(selector), value)) in self._all_headers

    def select(self, selector: Selector) -> Found | None:
        """Returns None for an absent value or JSON null. A malformed body raises ValueError."""
        match selector.source:
            case "body":
                return self.body
            case "header":
                return self._headers.get(selector.name)
            case "parameter" if selector.name in self._in_query:
                return self._in_query[selector.name]
            case "parameter":
                return self.parameters.get(selector.name)
            case "parameterFile":
                return next((value for name, value in self.parts if name == selector.name), None)
        return _at(self._legible_document, selector)


def _at(document: Document | None, selector: Selector) -> Json | None:
    raw = document.at(selector.path) if document else None
    return None if raw is None or raw == b"null" else Json(raw)
