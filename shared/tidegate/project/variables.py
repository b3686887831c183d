"""Which variables a flow sees, and their typed values."""

import contextlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from tidegate.bodies.encoding import as_json, as_text
from tidegate.project import templates
from tidegate.project.definitions import Flow, Step, Variable, VariableType

PROPS = ("prop_current_timestamp", "prop_actualruntime", "prop_actual_runtime", "prop_lastruntime")

_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,4})?")
_MAX_NUMBER_LENGTH = 1000
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("false", "0", "no", "off"), False)


def step_names(step: Step) -> set[str]:
    """The variables that are filled into a step."""
    http, respond = step.http, step.respond
    return templates.names(
        [
            step.command,
            step.variables,
            respond and [respond.headers, respond.body],
            http and [http.url, http.headers, http.body, msgspec.to_builtins(http.auth)],
        ]
    )


def default_names(variable: Variable) -> set[str]:
    """The project variables that are filled into a flow variable's default."""
    # A malformed default is reported where it stands, not by each step that uses it.
    with contextlib.suppress(ValueError):
        return templates.names(variable.default) if variable.type == "text" else set()
    return set()


def visible(project: Mapping[str, Variable], flow: Flow) -> dict[str, Variable]:
    """A flow's own variables, the project's plain ones, and the secrets that it refers to."""
    referenced = set(flow.secrets).union(*map(step_names, flow.steps))
    inherited = {
        name: variable
        for name, variable in project.items()
        if variable.type != "secret" or name in referenced
    }
    return inherited | flow.variables


def holds_secret(name: str, project: Mapping[str, Variable], flow: Flow) -> bool:
    """Whether a variable is a secret, or has one filled into its default."""
    if own := flow.variables.get(name):
        filled = (project[other] for other in default_names(own) if other in project)
        return any(variable.type == "secret" for variable in (own, *filled))
    return name in project and project[name].type == "secret"


def open_to_callers(project: Mapping[str, Variable], flow: Flow) -> set[str]:
    """The variables that someone without the admin token may be able to set."""
    public = {
        name for name, variable in (dict(project) | flow.variables).items() if variable.public
    }
    return public | mapped(flow)


def mapped(flow: Flow) -> set[str]:
    return {*flow.mapping, *((flow.url_trigger and flow.url_trigger.mapping) or ())}


def parse(kind: VariableType, text: str) -> Any:
    """The value that a text stands for. Fractions are Decimals, which keep their digits."""
    if kind == "number":
        text = text.strip()
        if len(text) > _MAX_NUMBER_LENGTH or not _NUMBER.fullmatch(text):
            raise ValueError("must be a number such as 42 or 19.90")
        return int(text) if text.lstrip("+-").isdigit() else Decimal(text)
    if kind == "boolean":
        if (value := _BOOLEANS.get(text.strip().lower())) is None:
            raise ValueError("must be true or false")
        return value
    if kind == "json":
        try:
            return json.loads(text, parse_float=Decimal)
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"must be JSON ({error})") from None
    return Path(text) if kind == "file" else text


def default_text(variable: Variable) -> str | None:
    """A default as the text that `parse` takes."""
    if variable.default is None:
        return None
    return as_json(variable.default) if variable.type == "json" else as_text(variable.default)
