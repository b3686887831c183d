"""Parses query strings and forms, keeping repeated keys and empty values, and encodes multipart.

Bytes that do not fit the charset become lone surrogates, which `is_readable` detects.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple
from urllib.parse import unquote_to_bytes

import multipart

from tidegate.basics.ids import new_id
from tidegate.basics.units import KIB

MAX_FIELDS = 10_000
URLENCODED, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_LONGEST_FILE_NAME = 255
# Python accepts these names as codecs, but they are not charsets.
_NO_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined")
_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")
# A chunk ends just before a percent escape, so that no escape is cut in two.
_CHUNK = re.compile(rb".{1,16384}[^%]*", re.DOTALL)


class BadForm(ValueError):
    pass


class Upload(NamedTuple):
    filename: str
    content: bytes


Part = tuple[str, str | Upload]


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def charset(content_type: str, default: str = "utf-8") -> str:
    """Returns the declared charset if Python knows it, and otherwise the default."""
    return known_charset(declared_charset(content_type), default)


def declared_charset(content_type: str) -> str:
    return str(multipart.parse_options_header(content_type)[1].get("charset", ""))


def known_charset(declared: str, default: str = "utf-8") -> str:
    if not declared:
        return default
    try:
        b"a".decode(declared, "replace")
    except (LookupError, ValueError):
        return default
    name = codecs.lookup(declared).name
    return default if name in _NO_CHARSETS else name


def decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding, "surrogateescape")
    except UnicodeError:
        raise BadForm(f"the body is not valid {encoding}") from None


def readable(text: str) -> str:
    """Puts U+FFFD in place of each byte that did not fit the charset."""
    return _UNDECODED_BYTE.sub("\ufffd", text)


def is_readable(text: str) -> bool:
    return text.isascii() or not _UNDECODED_BYTE.search(text)


def pairs(text: str, encoding: str = "utf-8") -> list[tuple[str, str]]:
    return _pairs(text.encode(encoding, "surrogateescape"), encoding)


def _pairs(data: bytes, encoding: str) -> list[tuple[str, str]]:
    if data.count(b"&") >= MAX_FIELDS:
        raise BadForm(f"the form has more than {MAX_FIELDS} fields")
    fields = (field.partition(b"=") for field in data.split(b"&") if field)
    return [(_unquote(name, encoding), _unquote(value, encoding)) for name, _, value in fields]


def _unquote(data: bytes, encoding: str) -> str:
    """Works in chunks, because urllib makes an object of each escape and keeps them all."""
    data = data.replace(b"+", b" ")
    if b"%" in data:
        data = b"".join([unquote_to_bytes(chunk[0]) for chunk in _CHUNK.finditer(data)])
    return decode(data, encoding)


def parts(content_type: str, body: IO[bytes], *, contents: bool = True) -> list[Part]:
    """Returns the fields and files, if the body is a form. Files are empty unless `contents`."""
    body.seek(0)
    kind, encoding = media_type(content_type), charset(content_type)
    if kind == URLENCODED:
        data = body.read()
        if encoding.startswith(("utf-16", "utf-32")):
            # In these charsets "&" and "=" are not single bytes, so the body is recoded first.
            data, encoding = readable(decode(data, encoding)).encode(), "utf-8"
        # A form that was typed into a file may have a byte-order mark and a last line break.
        return list(_pairs(data.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n"), encoding))
    if kind != MULTIPART:
        return []
    boundary = multipart.parse_options_header(content_type)[1].get("boundary", "")
    try:
        return list(_multipart(boundary, body, encoding, contents))
    except multipart.MultipartError as error:
        raise BadForm(f"the multipart body is broken: {error}") from None


def _multipart(boundary: str, body: IO[bytes], encoding: str, contents: bool) -> Iterator[Part]:
    parser = multipart.PushMultipartParser(boundary, max_segment_count=MAX_FIELDS)
    chunks: list[bytes] = []
    for event in parser.parse_blocking(body.read, 256 * KIB):
        if isinstance(event, multipart.MultipartSegment):
            segment, chunks = event, []
        elif event is not None:
            if contents or segment.filename is None:
                chunks.append(bytes(event))
        elif segment.filename is None:
            declared = charset(segment.header("Content-Type") or "", encoding)
            yield segment.name or "", decode(b"".join(chunks), declared)
        elif segment.filename or segment.size:
            # A browser sends a nameless, empty file for an input that was left blank.
            yield segment.name or "", Upload(safe_filename(segment.filename), b"".join(chunks))


def encode(fields: Iterable[Part]) -> tuple[str, bytes]:
    """Returns the content type and the body of a multipart form with these fields."""
    boundary, pieces = new_id(), []
    for name, value in fields:
        disposition = f"form-data; name={multipart.content_disposition_quote(name)}"
        if isinstance(value, Upload):
            disposition += f"; filename={multipart.content_disposition_quote(value.filename)}"
        head = f"--{boundary}\r\nContent-Disposition: {disposition}\r\n\r\n"
        content = value.content if isinstance(value, Upload) else readable(value).encode()
        pieces += [readable(head).encode(), content, b"\r\n"]
    return f"{MULTIPART}; boundary={boundary}", b"".join([*pieces, f"--{boundary}--".encode()])


def safe_filename(name: str) -> str:
    """Reduces a sender's file name to its last part, so that it cannot leave its folder."""
    name = re.sub(r"[\x00-\x1f\x7f]", "_", re.split(r"[/\\]", name)[-1])
    # The end is kept, because the extension matters most.
    name = name.encode(errors="replace")[-_LONGEST_FILE_NAME:].decode(errors="ignore")
    return "upload" if name in ("", ".", "..") else name
