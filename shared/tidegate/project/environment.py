"""Looks up the names that variables give as `env`: in the environment, and then in `.env`."""

import contextlib
import io
import os
import re
import time
from collections import ChainMap
from pathlib import Path

from tidegate.basics.units import MIB
from tidegate.bodies import forms

FILE = ".env"
_MAX_SIZE = MIB
# A file that changed more recently than this may be half saved, so the earlier values stand.
_SETTLE_SECONDS = 0.2
_SINGLE_QUOTED = re.compile(r"=\s*'")
_NAMED = re.compile(r"(?m)^\W*(?:\w+[ \t]+)?(\w+)\s*[=:]")


class Unreadable(ValueError):
    """The name has a value that cannot be used, so falling back on a default would be wrong."""


class Environment:
    def __init__(self, project: Path, file: Path | None = None) -> None:
        self._file = file or project / FILE
        self._values: dict[str, str | Unreadable] = {}
        # If this is set, the whole file is unreadable and could hold any name.
        self._fault: Unreadable | None = None
        self._version: tuple[int, ...] | None = None
        self._looked_at: float | None = None

    def get(self, name: str) -> str | None:
        """Returns None if the value is missing or empty. Raises Unreadable."""
        value: str | Unreadable | None = os.environ.get(name, "").rstrip("\r\n")
        if not value:
            self._look()
            value = self._fault or self._values.get(name)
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
        now, is_first = time.monotonic(), self._looked_at is None
        if self._looked_at is not None and now - self._looked_at < _SETTLE_SECONDS:
            return
        self._looked_at = now
        # Editors remove a file for a moment as they save it, so a missing one keeps its values.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            try:
                self._read(is_first=is_first)
            except PermissionError as error:
                self._version, self._fault = None, Unreadable(f"{self._file}: {error.strerror}")

    def _read(self, *, is_first: bool) -> None:
        found = self._file.stat()
        version = (found.st_ino, found.st_mtime_ns, found.st_size)
        is_settled = is_first or abs(time.time() - found.st_mtime) >= _SETTLE_SECONDS
        # A virtual environment is often a folder of this name.
        if version != self._version and is_settled and self._file.is_file():
            with self._file.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                text = file.read(_MAX_SIZE + 1)
            self._version, self._fault = version, None
            if len(text) > _MAX_SIZE:
                self._fault = Unreadable(f"{self._file} is larger than 1 MiB")
            elif "\0" in text:
                self._fault = Unreadable(f"{self._file} is not UTF-8; save it as UTF-8")
            else:
                self._values = parse(text, self._file.name)


def parse(text: str, label: str) -> dict[str, str | Unreadable]:
    """A bad line spoils only its own name, since other programs may share the file."""
    # `dotenv_values` drops bad lines and unknown names in silence, and expands in single quotes.
    from dotenv.parser import parse_stream
    from dotenv.variables import Variable, parse_variables

    found: dict[str, str | Unreadable] = {}
    good, room = dict[str, str](), _MAX_SIZE
    known = ChainMap({name: value for name, value in os.environ.items() if value}, good)
    for key, value, (written, line), is_bad in parse_stream(io.StringIO(text)):
        line += written[: len(written) - len(written.lstrip())].count("\n")
        where = f"line {line} of {label}"
        if is_bad:
            fault = Unreadable(f"{where} is not NAME=VALUE, or its quotes do not match")
            found |= dict.fromkeys(_NAMED.findall(written), fault)
        elif key and value is not None:
            if not _SINGLE_QUOTED.match(written, written.index("=")):
                atoms = list(parse_variables(value))
                needed = (one for one in atoms if isinstance(one, Variable) and one.default is None)
                if any(one.name not in known for one in needed):
                    why = "has a ${...} that is not set; in single quotes it stays as it is"
                    found[key] = Unreadable(f"{where} {why}")
                    continue
                pieces = [atom.resolve(known) for atom in atoms]
                if (room := room - sum(map(len, pieces))) < 0:
                    found[key] = Unreadable(f"{where} makes the values larger than 1 MiB")
                    continue
                value = "".join(pieces)
            found[key] = good[key] = value
    return found
