"""Makes up the triggers and the variables of a rehearsal."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.basics.ids import new_id
from tidegate.bodies import encoding
from tidegate.model.events import TriggerEvent, TriggerReceived
from tidegate.project import variables
from tidegate.project.definitions import Flow, Kind, Project
from tidegate.project.secrets import Secrets, is_secret_header
from tidegate.steps import values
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


def values_of(
    project: Project, flow: Flow, secrets: Secrets, given: Mapping[str, Any]
) -> dict[str, Value]:
    """`given` replaces stored values, secrets too. A text is read as the variable's type."""
    picked = values.pick(project.variables, flow, secrets)
    for name, value in given.items():
        if name in picked:
            picked[name] = _with(name, picked[name], value)
        elif name not in project.variables:
            raise Invalid([Fault(name, f"the flow has no such variable{suggest(name, picked)}")])
    return picked


def _with(name: str, stored: Value, given: Any) -> Value:
    is_json = stored.type == "json" and not isinstance(given, str)
    text = encoding.as_json(given) if is_json else encoding.as_text(given)
    try:
        variables.parse(stored.type, text)
    except ValueError as error:
        raise Invalid([Fault(name, str(error))]) from None
    text = str(Path(text).absolute()) if stored.type == "file" else text
    return replace(stored, text=text, why_empty="", hidden={name: text} if stored.secret else {})
