"""Finds text in a body, in any letter case, and however its sender has escaped it."""

import html
import json
import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote_plus

from tidegate.bodies import charsets

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def _readings(text: str, charset: str) -> Iterator[str]:
    """A form's field can hold JSON, and a JSON string can hold JSON again."""
    yield text
    if "&" in text:
        yield html.unescape(text)
    for outer in {text, unquote_plus(text, charset)}:
        yield outer
        for _ in range(2):
            if "\\" in outer:
                yield (outer := _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), outer))


class Needle:
    def __init__(self, text: str) -> None:
        self._text = _folded(text)
        self._bytes = self._text.encode(errors="surrogatepass")

    def is_in_text(self, text: str, charset: str = "utf-8") -> bool:
        return any(self._text in _folded(reading) for reading in _readings(text, charset))

    def is_in_body(self, content_type: str, body: bytes) -> bool:
        if self._bytes in body.lower():
            return True
        if body.isascii() and not any(sign in body for sign in b"\\%+&\0"):
            return False
        charset = charsets.charset(content_type, body)
        return self.is_in_text(body.decode(charset, "replace"), charset)
