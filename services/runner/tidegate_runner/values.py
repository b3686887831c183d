"""The values of a flow's variables: picked by the runner, typed and filled in by the worker."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tidegate import templates, variables
from tidegate.context import Context
from tidegate.definitions import Flow, Variable
from tidegate.secrets import Secrets, why_empty
from tidegate_runner.messages import Value


class StepFailed(Exception):
    """A failure whose message says it all, so the log needs no traceback."""


def pick(project: Mapping[str, Variable], flow: Flow, secrets: Secrets) -> dict[str, Value]:
    """Reads only the secrets that the flow refers to."""

    def text_of(variable: Variable) -> str | None:
        if variable.type == "secret":
            return secrets.value(variable)
        return variables.default_text(variable)

    values = {}
    for name, variable in variables.visible(project, flow).items():
        text, sources = text_of(variable), [variable]
        if name in flow.variables and variable.type == "text" and text:
            sources = [project[other] for other in variables.default_names(variable)]
            text = templates.fill(text, lambda other, _: text_of(project[other]) or "")
        missing = [v for v in sources if v.type == "secret" and text_of(v) is None]
        values[name] = Value(
            type=variable.type,
            text=None if missing else text,
            required=variable.required,
            public=variable.public,
            secret=variables.holds_secret(name, project, flow),
            why_empty=why_empty(missing[0]) if missing else "",
        )
    return values


def typed(values: Mapping[str, Value]) -> dict[str, Any]:
    """Fresh for each cycle, so that a step's changes do not reach the next one."""
    result = {}
    for name, value in values.items():
        if value.text is None and value.required:
            raise StepFailed(_no_value(name, value))
        result[name] = None if value.text is None else variables.parse(value.type, value.text)
    return result


def _no_value(name: str, value: Value) -> str:
    return f'the variable "{name}" has no value' + (value.why_empty and f": {value.why_empty}")


class Scope:
    """What `${name}` means in one cycle."""

    def __init__(self, context: Context, values: Mapping[str, Value]) -> None:
        self._context = context
        self._values = values
        # The variables whose value came from a caller.
        self.from_caller: set[str] = set()

    def value(self, name: str) -> Any:
        if name in variables.PROPS:
            moment = self._context.props[name]
            return moment.isoformat() if isinstance(moment, datetime) else None
        value = self._context.variables.get(name)
        if value is None and self.is_secret(name):
            raise StepFailed(_no_value(name, self._values[name]))
        return value

    def text(self, name: str) -> str:
        return variables.as_text(self.value(name))

    def is_secret(self, name: str) -> bool:
        return name in self._values and self._values[name].secret

    def holds_secret(self, template: object) -> bool:
        return any(map(self.is_secret, templates.names(template)))

    def fill(self, template: str) -> str:
        return templates.fill(template, lambda name, _: self.text(name))
