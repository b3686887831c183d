"""Reads and masks secrets. A service takes them from its environment and files, never the log."""

import base64
import json
import os
import re
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from tidegate.project.definitions import Variable
from tidegate.project.environment import Environment, Unreadable

MASK = "***"
_SECRET_HEADER = re.compile(
    r"^(x-)?token$|(^|[-_])(authorization|cookie|secret|password|api[-_]?key"
    r"|(auth|api|access|bearer|gitlab|private|security|session|webhook)[-_]?token)($|[-_])"
)
_REREAD_SECONDS = 1.0
_SHORTEST_PART = 8


class Secrets:
    def __init__(self, project: Path, env_file: Path | None = None) -> None:
        self.environment = Environment(project, env_file)
        self._project = project
        self._files: dict[str, tuple[float, str | None]] = {}

    def value(self, variable: Variable) -> str | None:
        """Returns None if the value is missing or empty. A changed file shows within 1 s."""
        if variable.file is None:
            try:
                return self.environment.get(variable.env or "")
            except Unreadable:
                return None
        now = time.monotonic()
        cached = self._files.get(variable.file)
        if cached is None or now - cached[0] > _REREAD_SECONDS:
            cached = self._files[variable.file] = (now, self._read(variable.file))
        return cached[1]

    def values(self, variables: Iterable[Variable]) -> frozenset[str]:
        return frozenset(filter(None, map(self.value, variables)))

    def why_empty(self, variable: Variable) -> str:
        if variable.file is None:
            return self.environment.why_empty(variable.env or "")
        return f"the file {variable.file} is missing, empty, unreadable or not UTF-8"

    def _read(self, name: str) -> str | None:
        try:
            return (self._project / name).read_text("utf-8-sig").strip() or None
        except (OSError, ValueError):
            return None


@lru_cache(maxsize=512)
def is_secret_header(name: str) -> bool:
    return bool(_SECRET_HEADER.search(name))


def names_in_environment(secrets: Iterable[Variable]) -> frozenset[str]:
    return frozenset(secret.env for secret in secrets if secret.env)


def step_environment(hidden: frozenset[str]) -> dict[str, str]:
    """Returns this process's environment without Tidegate's settings and the hidden variables."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in hidden and not name.startswith("TIDEGATE_")
    }


class Mask:
    """Hides secrets in text, also where a step has quoted, escaped or split them."""

    def __init__(self, values: frozenset[str]) -> None:
        self.values = values
        hidden = sorted({s for value in values for s in spellings(value)}, key=len)
        self.longest = len(hidden[-1]) if hidden else 0
        self._pattern = re.compile("|".join(map(re.escape, reversed(hidden))) or r"(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(MASK, text)


def spellings(value: str) -> list[str]:
    """Journals store places in this list, so a new spelling must not move the others."""
    raw = value.encode(errors="surrogateescape")
    return [
        value,
        value.lower(),
        quote(raw),
        quote(raw, safe=""),
        quote_plus(raw),
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        repr(value)[1:-1],
        repr(raw)[2:-1],
        base64.b64encode(raw).decode().rstrip("="),
        *(line for line in value.splitlines() if len(line) >= _SHORTEST_PART),
        *sorted(_url_parts(value)),
    ]


def _url_parts(value: str) -> set[str]:
    """Returns the parts of a secret URL, as HTTP libraries may print it tidied or in part."""
    match = re.fullmatch(r"\w+://(?:[^/?#]*?:([^/?#]*)@)?[^/?#]*([^?#]*)\??([^#]*).*", value)
    parts = [part for part in match.groups("") if len(part) >= _SHORTEST_PART] if match else []
    return {*parts, *map(unquote, parts), *(quote(part, safe="/%:@!$&'()*+,;=?") for part in parts)}
