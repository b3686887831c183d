"""Defines the flags that describe a request for `send` and `try`, and reads them."""

import mimetypes
import re
import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer

from tidegate.bodies import forms
from tidegate_cli.commands import options

JSON = "application/json"
Headers = Annotated[
    list[str] | None,
    typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="Add a header."),
]
Query = Annotated[
    list[str] | None, typer.Option("--query", metavar="NAME=VALUE", help="Add to the query.")
]
_HEADER = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*[:=]([^\x00-\x08\x0a-\x1f]*)", re.ASCII)


def headers(given: list[str] | None, file: Path | None, usual: str = JSON) -> dict[str, str]:
    """The content type comes from the file's ending, unless it is given."""
    ending = file.suffix.lower() if file else ""
    known = {".form": forms.URLENCODED} | mimetypes.MimeTypes().types_map[True]
    found = {"content-type": known.get(ending, usual)}
    for text in given or ():
        if not (match := _HEADER.fullmatch(text)):
            raise typer.BadParameter("must be 'NAME: VALUE' on one line", param_hint="--header")
        found[match[1].lower()] = match[2].strip()
    return found


def query(given: list[str] | None) -> str:
    return urlencode(options.pairs("--query", given), errors="surrogateescape")


def body(file: Path, content_type: str) -> bytes:
    try:
        content = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        hint = "; the body comes from a file, or with - from standard input" * ("{" in str(file))
        raise typer.BadParameter(f"cannot read {file}: {error.strerror}{hint}") from None
    # An editor ends the file with a line break, which would become part of a form's last value.
    is_form = forms.media_type(content_type) == forms.URLENCODED
    return content.rstrip(b"\r\n") if is_form else content
