"""Gives the variables of one cycle their typed values, and fills them into templates."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tidegate.basics.errors import Invalid
from tidegate.bodies import encoding
from tidegate.bodies.forms import Upload
from tidegate.context import Context, Permanent, Trigger
from tidegate.model.events import TriggerEvent
from tidegate.project import overrides, references, templates, variables
from tidegate.project.definitions import Flow
from tidegate.project.overrides import Override, Slot
from tidegate.project.references import TABLES, Reference
from tidegate.project.selectors import Request
from tidegate.project.variables import PROPS
from tidegate.steps.errors import BadInput, StepFailed
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.parts import Missing, Parts
from tidegate.steps.values import Value


def _no_value(name: str, value: Value) -> str:
    return f'the variable "{name}" has no value' + (value.why_empty and f": {value.why_empty}")


class Scope:
    """Knows what each `${name}` stands for in one cycle."""

    def __init__(self, context: Context, values: Mapping[str, Value]) -> None:
        self._context = context
        self._values = values
        # These variables got their value from a caller, and so are not trusted to name a host.
        self.from_caller: set[str] = set()
        self._parts = Parts()

    def assign(self, flow: Flow, event: TriggerEvent, request: Request) -> None:
        """Sets the variables afresh, so that no override or step affects the next cycle."""
        if not self._values:
            return
        table = {n: Slot(v.type, v.public, v.secret, v.is_needed) for n, v in self._values.items()}
        try:
            given = overrides.find(event.kind, flow, table, request)
        except Invalid as error:
            raise BadInput("; ".join(map(str, error.faults))) from None
        for name, value in self._values.items():
            self._context.variables[name] = self._typed(name, given.get(name, value.text))
        self.from_caller = set(event.from_caller if event.kind == "flow" else given)
        if event.kind == "manual":
            # An operator is trusted, unless standing in for a caller.
            self.from_caller &= {n for n in given if table[n].public} | variables.mapped(flow)

    def _typed(self, name: str, source: Override | None) -> Any:
        value = self._values[name]
        if isinstance(source, Upload):
            return self._context.trigger.save(*source)
        if source is None and value.required:
            raise StepFailed(_no_value(name, value))
        return None if source is None else variables.parse(value.type, source)

    def is_from_caller(self, name: str) -> bool:
        return name in self.from_caller or references.parse(name) is not None

    def _source(self, reference: Reference) -> Any:
        if reference.step:
            return self._context.results[reference.step]
        return self._context.forwarded if reference.of_batch else self._context.trigger

    def _follow(self, name: str, reference: Reference) -> Any:
        try:
            return self._parts.at(self._source(reference), reference.path)
        except (ValueError, Permanent) as error:
            raise BadInput(f"${{{name}}} cannot be read: {error}") from None

    def holds(self, condition: str) -> bool:
        """Decides an `if` or `unless`."""
        name = templates.sole_name(condition) or ""
        if (reference := references.parse(name)) is None:
            return bool(self._context.variables.get(name) or (name in PROPS and self.value(name)))
        source, path = self._source(reference), reference.path
        try:
            value = self._follow(name, reference) if path else source
        except Missing:
            return False
        # A header or a query has no other way to say "false" or 0 than as text.
        is_text = isinstance(source, Trigger | Reply) and len(path) > 1 and path[0] in TABLES
        return value.strip().lower() not in ("", "0", "false", "null") if is_text else bool(value)

    def value(self, name: str) -> Any:
        if reference := references.parse(name):
            try:
                return self._follow(name, reference)
            except Missing as error:
                has_none = reference.step and self._source(reference) is None
                why = "that step was passed over, timed out or returned None" if has_none else error
                raise BadInput(f"${{{name}}} is missing: {why}") from None
        if name in PROPS:
            moment = self._context.props[name]
            return moment.isoformat() if isinstance(moment, datetime) else None
        value = self._context.variables.get(name)
        if value is None and self.is_secret(name):
            raise StepFailed(_no_value(name, self._values[name]))
        return value

    def text(self, name: str) -> str:
        return encoding.as_text(self.value(name))

    def is_secret(self, name: str) -> bool:
        return name in self._values and self._values[name].secret

    def holds_secret(self, template: object) -> bool:
        return any(map(self.is_secret, templates.names(template)))

    def fill(self, template: str) -> str:
        return templates.fill(template, lambda name, _: self.text(name))

    def fill_json(self, template: Any) -> Any:
        """Fills in a table, list or text. A lone placeholder keeps the type of its value."""
        if isinstance(template, dict):
            return {key: self.fill_json(item) for key, item in template.items()}
        if isinstance(template, list):
            return [self.fill_json(item) for item in template]
        if isinstance(template, str):
            name = templates.sole_name(template)
            return self.value(name) if name else self.fill(template)
        return template
