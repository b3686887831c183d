"""Works out which variables a flow sees, and parses their values by type."""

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
from tidegate.project.environment import Environment, Unreadable

PROPS = ("prop_current_timestamp", "prop_actualruntime", "prop_actual_runtime", "prop_lastruntime")

_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,4})?")
_MAX_NUMBER_LENGTH = 1000
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("false", "0", "no", "off"), False)


def step_names(step: Step) -> set[str]:
    http, respond = step.http, step.respond
    response = respond and [respond.headers, respond.body]
    request = http and [
        http.url,
        http.headers,
        http.body,
        msgspec.to_builtins(http.auth),
        http.sign,
    ]
    pause = [step.sleep, step.wait_for and [step.wait_for.key, step.wait_for.timeout]]
    own = [step.command, step.variables, step.args, step.if_, step.unless]
    return templates.names(
        [own, response, request, pause, step.emit and [step.emit.body, step.emit.id]]
    )


def default_names(variable: Variable) -> set[str]:
    """Returns the names of the project variables that are filled into a variable's default."""
    # A malformed default is reported where it stands, not by each step that uses it.
    with contextlib.suppress(ValueError):
        return templates.names(variable.default) if variable.type == "text" else set()
    return set()


def visible(project: Mapping[str, Variable], flow: Flow) -> dict[str, Variable]:
    """Returns a flow's own variables, the project's plain ones, and the secrets it refers to."""
    referenced = set(flow.secrets).union(*map(step_names, flow.steps))
    inherited = {n: v for n, v in project.items() if v.type != "secret" or n in referenced}
    return inherited | flow.variables


def holds_secret(name: str, project: Mapping[str, Variable], flow: Flow) -> bool:
    """Tells whether a variable is a secret, or has one filled into its default."""
    if own := flow.variables.get(name):
        filled = (project[other] for other in default_names(own) if other in project)
        return any(variable.type == "secret" for variable in (own, *filled))
    return name in project and project[name].type == "secret"


def open_to_callers(project: Mapping[str, Variable], flow: Flow) -> set[str]:
    """Returns the variables that someone without the admin token may be able to set."""
    scope = dict(project) | flow.variables
    return {name for name, variable in scope.items() if variable.public} | mapped(flow)


def mapped(flow: Flow) -> set[str]:
    return {*flow.mapping, *((flow.url_trigger and flow.url_trigger.mapping) or ())}


def parse(kind: VariableType, text: str) -> Any:
    """Converts text to a variable's type. Fractions become Decimals, which keep their digits."""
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


def from_environment(variable: Variable, environment: Environment) -> str | None:
    """Returns the text that `env` gives a variable that is no secret. Raises Unreadable."""
    text = environment.get(variable.env) if variable.env else None
    try:
        if text is not None:
            parse(variable.type, text)
    except ValueError as error:
        raise Unreadable(f"the environment variable {variable.env} {error}") from None
    return text


def default_text(variable: Variable) -> str | None:
    """Returns a variable's default as the text that `parse` takes, or None if it has none."""
    if variable.default is None:
        return None
    return as_json(variable.default) if variable.type == "json" else as_text(variable.default)
