"""Makes up the triggers and the variables of a rehearsal."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.basics.ids import new_id
from tidegate.bodies import encoding
from tidegate.model.events import TriggerEvent, TriggerReceived
from tidegate.project import variables
from tidegate.project.definitions import Flow, Kind, Project, Variable
from tidegate.project.secrets import Mask, Secrets, is_secret_header
from tidegate.steps import learned_secrets, values
from tidegate.steps.values import Value

Member = tuple[TriggerEvent, bytes]


def flow_named(project: Project, name: str) -> Flow:
    if name not in project.flows:
        raise Invalid([Fault("", f'there is no flow "{name}"{suggest(name, project.flows)}')])
    return project.flows[name]


def usual_kind(flow: Flow, *, has_request: bool) -> Kind:
    if flow.source:
        return "webhook" if flow.webhook else "topic"
    if has_request:
        return "url" if flow.url_trigger else "alarm"
    return "schedule" if flow.schedule else "manual"


def made_up(kind: Kind, body: bytes, headers: Mapping[str, str], query: str = "") -> Member:
    """Leaves out the headers that the gateway would not store."""
    lowered = {name.lower(): value for name, value in headers.items()}
    kept = [(name, value) for name, value in lowered.items() if not is_secret_header(name)]
    now = datetime.now(UTC)
    return TriggerReceived(new_id(), kind, now, 0, headers=kept, query=query, size=len(body)), body


class Values(NamedTuple):
    of_the_flow: Mapping[str, Value] = {}
    # As in a runner, this hides all of the project's secrets, since any may turn up in a text.
    mask: Mask = Mask(frozenset())

    def masked(self, text: str) -> str:
        return learned_secrets.mask(self.mask(text))


class _Secrets(Secrets):
    """Prefers the values that a rehearsal was given to those of the environment and files."""

    def __init__(self, folder: Path, env_file: Path | None) -> None:
        super().__init__(folder, env_file)
        self.given: dict[Variable, str] = {}

    def value(self, variable: Variable) -> str | None:
        return self.given[variable] if variable in self.given else super().value(variable)


def values_of(
    project: Project,
    flow: Flow,
    given: Mapping[str, Any],
    folder: Path,
    env_file: Path | None = None,
) -> Values:
    """`given` replaces stored values, secrets too. A text is read as the variable's type."""
    secrets = _Secrets(folder, env_file)
    shared, own = dict(project.variables), dict(flow.variables)
    for name, value in given.items():
        if (variable := (table := own if name in own else shared).get(name)) is None:
            known = {*own, *shared}
            raise Invalid([Fault(name, f"the flow has no such variable{suggest(name, known)}")])
        if variable.type == "secret":
            secrets.given[variable] = str(value)
        else:
            default = _default(name, variable, value, is_template=table is own)
            table[name] = replace(variable, default=default, env=None)
    picked = values.pick(shared, replace(flow, variables=own), secrets)
    return Values(picked, Mask(secrets.values(project.secrets)))


def _default(name: str, variable: Variable, given: Any, *, is_template: bool) -> Any:
    is_json = variable.type == "json" and not isinstance(given, str)
    text = encoding.as_json(given) if is_json else encoding.as_text(given)
    try:
        typed = variables.parse(variable.type, text)
    except ValueError as error:
        raise Invalid([Fault(name, str(error))]) from None
    if variable.type == "text" and is_template:
        return text.replace("${", "$${")
    # The steps will run in the project's folder.
    return typed.absolute() if variable.type == "file" else typed
