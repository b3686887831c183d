"""Finds the variables that Python steps have changed, also within a table or list."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from tidegate.steps import json_values
from tidegate.steps.errors import NotKept


class VariablesBefore:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._values = dict(variables)
        self._written = {n: _written(v) for n, v in variables.items() if isinstance(v, dict | list)}

    def changed(self, now: Mapping[str, Any]) -> Raw:
        """Returns them as JSON, with null for one that was deleted. Raises NotKept."""
        changed = {}
        for name in {**self._values, **now}:
            value, was = now.get(name), self._written.get(name)
            if value is not self._values.get(name) or (was and was != _written(value)):
                try:
                    changed[str(name)] = Raw(json_values.dump(value))
                except NotKept as error:
                    raise NotKept(str(error), f'the variable "{name}"') from None
        return Raw(msgspec.json.encode(changed))


def _written(value: object) -> bytes | None:
    try:
        return json_values.dump(value)
    except NotKept:
        return None
