"""Looks up the names that variables give as `env`: in the environment, and then in `.env`."""

import io
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tidegate.basics.units import MIB
from tidegate.bodies import forms
from tidegate.project.half_saved import CUT_SECONDS, is_cut

FILE = ".env"
_MAX_SIZE = MIB
# A file that changed more recently than this may be half saved, so the earlier values stand.
_SETTLE_SECONDS = 0.2
_SINGLE_QUOTED = re.compile(r"=\s*'")
_NAMED = re.compile(r"^\W*(?:\w+[ \t]+)?(\w+)\s*[=:]")


class Unreadable(ValueError):
    """The name has a value that cannot be used, so falling back on a default would be wrong."""


Values = dict[str, str | Unreadable]
# This holds a file's time of change, inode and size, or is None if there is no file.
_Version = tuple[float, int, int] | None


class _Content(NamedTuple):
    version: _Version = None
    saved_at: float = 0
    values: Values = {}
    # If this is set, the whole file is unreadable and could hold any name.
    fault: Unreadable | None = None
    saved: bytes = b""


class Environment:
    def __init__(self, project: Path, file: Path | None = None) -> None:
        self._file = file or project / FILE
        self._in_force = self._newest = _Content()
        self._looked_at: float | None = None

    def get(self, name: str) -> str | None:
        """Returns None if the value is missing or empty. Raises Unreadable."""
        value: str | Unreadable | None = os.environ.get(name, "").rstrip("\r\n")
        if not value:
            self._look()
            value = self._in_force.fault or self._in_force.values.get(name)
        if isinstance(value, Unreadable):
            raise value.with_traceback(None)
        if value and forms.readable(value) != value:
            raise Unreadable(f"the value of {name} is not UTF-8")
        return value or None

    def why_empty(self, name: str) -> str:
        try:
            self.get(name)
        except Unreadable as error:
            return str(error)
        return f"the environment variable {name} is not set or is empty, also in {self._file.name}"

    def _look(self) -> None:
        now = time.time()
        if self._looked_at is not None and abs(now - self._looked_at) < _SETTLE_SECONDS:
            return
        is_first, self._looked_at = self._looked_at is None, now
        if (version := _version(self._file)) != self._newest.version or self._newest.fault:
            self._newest = _read(self._file, version, version[0] if version else now)
        old, new = self._in_force, self._newest
        if new is old:
            return
        # A file that is being written anew is missing or short for a while.
        has_lost = old.values.keys() - new.values.keys() or is_cut(old.saved, new.saved)
        if is_first or abs(now - new.saved_at) >= (CUT_SECONDS if has_lost else _SETTLE_SECONDS):
            self._in_force = new


def _version(file: Path) -> _Version:
    try:
        found = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return (0, 0, 0)
    # A virtual environment is often a folder of this name.
    return None if stat.S_ISDIR(found.st_mode) else (found.st_mtime, found.st_ino, found.st_size)


def _read(file: Path, version: _Version, saved_at: float) -> _Content:
    text, fault = "", ""
    try:
        if version and not stat.S_ISREG(file.stat().st_mode):
            fault = "is no regular file, and each of Tidegate's processes must read it"
        elif version:
            with file.open(encoding="utf-8-sig", errors="surrogateescape") as opened:
                text = opened.read(_MAX_SIZE + 1)
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
    if len(text) > _MAX_SIZE or "\0" in text:
        fault = "is not UTF-8; save it as UTF-8" if "\0" in text else "is larger than 1 MiB"
    if fault:
        return _Content(version, saved_at, {}, Unreadable(f"{file} {fault}"))
    values = parse(text, file.name) if text else {}
    return _Content(version, saved_at, values, saved=text.encode(errors="surrogateescape"))


def parse(text: str, label: str) -> Values:
    """A bad line spoils only its own name, since other programs may share the file."""
    # `dotenv_values` drops bad lines and unknown names in silence, and expands in single quotes.
    found, room = Values(), _MAX_SIZE
    for name, value, written, line in _lines(text, 0):
        where = f"line {line} of {label}"
        try:
            if value is None:
                raise Unreadable(f"{where} is not NAME=VALUE, or its quotes do not match")
            is_literal = _SINGLE_QUOTED.match(written, written.index("="))
            pieces = [value] if is_literal else list(_expanded(value, found, where))
            if (room := room - sum(map(len, pieces))) < 0:
                raise Unreadable(f"{where} makes the values larger than 1 MiB")
            found[name] = "".join(pieces)
        except Unreadable as fault:
            found[name] = fault
    return found


def _lines(text: str, before: int) -> Iterator[tuple[str, str | None, str, int]]:
    """Yields each name, its value or None for a bad line, the line as written, and its number."""
    from dotenv.parser import parse_stream

    for name, value, (written, line), is_bad in parse_stream(io.StringIO(text)):
        line += before + written[: len(written) - len(written.lstrip())].count("\n")
        if is_bad:
            # A quote that is left open swallows the lines up to the next quote.
            first, _, swallowed = written.lstrip().partition("\n")
            yield from ((one, None, first, line) for one in _NAMED.findall(first))
            yield from _lines(swallowed, line)
        elif name and value is not None:
            yield name, value, written, line


def _expanded(value: str, earlier: Values, where: str) -> Iterator[str]:
    from dotenv.variables import Variable, parse_variables

    for atom in parse_variables(value):
        if not isinstance(atom, Variable):
            yield atom.resolve({})
        elif isinstance(known := os.environ.get(atom.name) or earlier.get(atom.name), Unreadable):
            raise known
        elif known is None and atom.default is None:
            raise Unreadable(
                f"{where} has a ${{...}} that is not set; single quotes keep it as it is"
            )
        else:
            yield known or atom.default or ""
