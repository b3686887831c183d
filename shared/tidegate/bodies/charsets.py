"""Decodes a body as text, in the charset that its sender declared."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from xml.parsers import expat

from tidegate.basics.units import MIB
from tidegate.bodies import forms

_PROLOG_BYTES = 512
# UTF-32's mark begins with that of UTF-16. Without a mark, the zeros show the order of the bytes.
_WIDE_CHARSETS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([\t-~]\0){4}": "utf-16-le",
    rb"(\0[\t-~]){4}": "utf-16-be",
}


def charset(content_type: str, body: bytes) -> str:
    """Returns the charset of the Content-Type, else that of an XML prolog, else UTF-8."""
    return forms.known_charset(declared(content_type, body))


def apparent(content_type: str, body: bytes) -> str:
    """Prefers a wide charset that the bytes show. This guess is for people, and never for steps."""
    wide = (name for sign, name in _WIDE_CHARSETS.items() if re.match(sign, body))
    return next(wide, None) or charset(content_type, body)


def decode(content_type: str, body: bytes) -> str:
    """Drops a byte-order mark. If the body is invalid, the UnicodeDecodeError names the charset."""
    with _explaining_errors(content_type, body) as encoding:
        return body.decode(encoding).removeprefix("\ufeff")


def check(content_type: str, body: bytes) -> None:
    """Raises the errors that `decode` would, without holding all of a large text in memory."""
    with _explaining_errors(content_type, body) as encoding:
        pieces = (body[start : start + MIB] for start in range(0, len(body), MIB))
        for _ in codecs.iterdecode(pieces, encoding):
            pass


def as_utf8(content_type: str, body: bytes) -> bytes:
    """Recodes a body and drops its byte-order mark. One that claims UTF-8 is not validated."""
    if charset(content_type, body) == "utf-8":
        return body.removeprefix(codecs.BOM_UTF8)
    return decode(content_type, body).encode()


@contextlib.contextmanager
def _explaining_errors(content_type: str, body: bytes) -> Iterator[str]:
    named = declared(content_type, body)
    encoding = forms.known_charset(named)
    try:
        yield encoding
    except UnicodeDecodeError as error:
        error.encoding = encoding
        if not named:
            error.reason += "; name the body's charset in its Content-Type"
        elif not forms.known_charset(named, ""):
            error.reason += f"; the declared charset {named[:40]!r} is unknown"
        raise


def declared(content_type: str, body: bytes) -> str:
    return forms.declared_charset(content_type) or _in_prolog(body)


def _in_prolog(body: bytes) -> str:
    if b"<" not in body[:4]:
        return ""
    named = [""]
    parser = expat.ParserCreate()
    parser.XmlDeclHandler = lambda _version, encoding, _alone: named.append(encoding or "")
    # expat reports the name even of a charset that it cannot read itself.
    with contextlib.suppress(expat.ExpatError, ValueError, LookupError):
        parser.Parse(body[:_PROLOG_BYTES])
    # .NET writes "utf-16" into the prolog of a text that it then sends as UTF-8.
    untrue = parser.ErrorCode == expat.errors.codes[expat.errors.XML_ERROR_INCORRECT_ENCODING]
    return "" if untrue or body.startswith(codecs.BOM_UTF8) else named[-1]
