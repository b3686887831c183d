"""Follows the path of a `${trigger...}` or `${steps...}` into a trigger, a reply or plain data."""

from collections.abc import Sequence
from typing import Any

from multidict import MultiMapping

from tidegate.basics.errors import suggest
from tidegate.bodies import encoding
from tidegate.context import Trigger
from tidegate.project import references
from tidegate.steps.http.http_reply import Reply

_NAMED = 10


class Missing(LookupError):
    pass


class Parts:
    """Serves one cycle, and parses each body only once."""

    def __init__(self) -> None:
        self._parsed: dict[int, Any] = {}

    def at(self, value: Any, path: Sequence[str]) -> Any:
        """Raises Missing, or ValueError if a body cannot be read."""
        for part in path:
            value = self._part(value, part)
        return self._plain(value)

    def _part(self, value: Any, part: str) -> Any:
        if isinstance(value, Trigger | Reply):
            own = references.OF_A_TRIGGER if isinstance(value, Trigger) else references.OF_A_REPLY
            if part == "json":
                return self._json(value)
            if part in own:
                return value.text() if part == "text" else getattr(value, part)
        elif isinstance(value, dict | MultiMapping):
            if part in value:
                return value[part]
            known = [name for name in value if isinstance(name, str)]
            beside = f", only {', '.join(known[:_NAMED])}" if known else " in an empty table"
            hint = suggest(part, known) or beside
            raise Missing(f'there is no "{part}"{hint}')
        elif isinstance(value, list | tuple) and part.isdecimal():
            if int(part) < len(value):
                return value[int(part)]
            raise Missing(f"there is no [{part}] in a list of {len(value)}")
        found = "null" if value is None else f"a {type(value).__name__}"
        raise Missing(f'there is no "{part}" in {found}')

    def _json(self, source: Trigger | Reply) -> Any:
        if id(source) not in self._parsed:
            if not source.body.strip():
                raise Missing("the body is empty")
            try:
                self._parsed[id(source)] = source.json(parse_float=encoding.number)
            except ValueError as error:
                raise ValueError(f"the body is not JSON ({error})") from None
            except (ArithmeticError, RecursionError):
                raise ValueError(
                    "the body has too large a number, or is nested too deeply"
                ) from None
        return self._parsed[id(source)]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, MultiMapping):
            return {str(name): value[name] for name in value}
        if isinstance(value, Trigger | Reply):
            head = {"id": value.id} if isinstance(value, Trigger) else {"status": value.status}
            try:
                return head | {"json": self._json(value)}
            except (Missing, ValueError):
                return head | {"text": value.text()}
        return value
