"""Query strings and form bodies, with repeated keys and empty values kept."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import parse_qsl

import multipart

MAX_FIELDS = 10_000
_LONGEST_FILE_NAME = 255


class BadForm(ValueError):
    pass


class Part(NamedTuple):
    name: str
    # Text for a field, bytes for a file.
    value: str | bytes
    filename: str = ""
    content_type: str = ""


def charset(content_type: str) -> str:
    """The declared charset, or UTF-8 if none that Python knows is declared."""
    declared = multipart.parse_options_header(content_type)[1].get("charset", "utf-8")
    try:
        b"a".decode(declared, "replace")
    except (LookupError, ValueError):
        return "utf-8"
    return codecs.lookup(declared).name


def pairs(text: str, encoding: str = "utf-8") -> list[tuple[str, str]]:
    try:
        return parse_qsl(text, keep_blank_values=True, encoding=encoding, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise BadForm(f"the form has more than {MAX_FIELDS} fields") from None


def parts(content_type: str, body: bytes) -> Iterator[Part]:
    """The fields and files of a form. Any other body has none."""
    kind, options = multipart.parse_options_header(content_type)
    encoding = charset(content_type)
    if kind == "application/x-www-form-urlencoded":
        for name, value in pairs(body.decode(encoding, "replace"), encoding):
            yield Part(name, value)
    elif kind == "multipart/form-data":
        try:
            yield from _multipart(options.get("boundary", ""), body, encoding)
        except multipart.MultipartError as error:
            raise BadForm(f"the multipart body is broken: {error}") from None


def _multipart(boundary: str, body: bytes, encoding: str) -> Iterator[Part]:
    with multipart.PushMultipartParser(boundary, max_segment_count=MAX_FIELDS) as parser:
        chunks: list[bytes] = []
        for event in parser.parse(body):
            if isinstance(event, multipart.MultipartSegment):
                segment, chunks = event, []
            elif event is not None:
                chunks.append(bytes(event))
            elif segment.filename is None:
                declared = segment.header("Content-Type", "") or ""
                text = b"".join(chunks).decode(
                    charset(declared) if segment.charset else encoding, "replace"
                )
                yield Part(segment.name or "", text)
            elif segment.filename or segment.size:
                # A browser sends a nameless, empty file for an input that was left blank.
                name = safe_filename(segment.filename)
                yield Part(segment.name or "", b"".join(chunks), name, segment.content_type or "")


def safe_filename(name: str) -> str:
    """The last part of a sender's file name, which cannot leave its folder."""
    name = re.sub(r"[\x00-\x1f\x7f]", "_", re.split(r"[/\\]", name)[-1])
    # The end is kept, because the extension matters most.
    name = name.encode(errors="replace")[-_LONGEST_FILE_NAME:].decode(errors="ignore")
    return "upload" if name in ("", ".", "..") else name
