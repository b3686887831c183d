"""Gives steps a form's or query's fields. One with invalid bytes raises only when it is read."""

from collections.abc import Callable
from typing import Any

from multidict import MultiDict, MultiDictProxy

from tidegate.bodies import forms
from tidegate.project.selectors import Request


def of(pairs: list[tuple[str, str]], request: Request) -> MultiDictProxy[str]:
    fields = MultiDict((forms.readable(name), value) for name, value in pairs)
    if all(map(forms.is_readable, fields.values())):
        return MultiDictProxy(fields)
    guarded = _PartlyLegible(fields)
    guarded.check = lambda name, value: legible(name, value, request)
    return guarded


def legible(name: str, value: str, request: Request) -> str:
    try:
        return request.legible(value)
    except ValueError as error:
        raise forms.BadForm(f"the field {name[:100]!r} {error}") from None


class _PartlyLegible(MultiDictProxy[str]):
    check: Callable[[str, str], str]

    def __getitem__(self, key: str) -> str:
        return self.check(key, super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def getone(self, key: str, *default: Any, **named: Any) -> Any:
        return self[key] if key in self else super().getone(key, *default, **named)

    def getall(self, key: str, *default: Any, **named: Any) -> Any:
        values = super().getall(key, *default, **named)
        return [self.check(key, value) for value in values] if key in self else values

    def items(self) -> Any:
        return [(name, self.check(name, value)) for name, value in super().items()]

    def values(self) -> Any:
        return [value for _, value in self.items()]
