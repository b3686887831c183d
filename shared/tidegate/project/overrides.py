"""Works out the values that one trigger gives to a flow's variables.

The gateway does this to refuse bad input. The worker does it again, from the stored request and the
newest definition.
"""

import codecs
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.bodies import forms, json_documents
from tidegate.bodies.forms import Upload
from tidegate.project import selectors, variables
from tidegate.project.definitions import DELIVERIES, Flow, Kind, Variable, VariableType
from tidegate.project.selectors import Found, Json, Request, Selector

_LONGEST_PARSED_JSON = 2**16
MANUAL_OPTIONS = ("at", "setLastRuntime")
# A multipart start puts this before a variable's name, so that it is not taken for an option.
PREFIX = "variables."

# An override is text for `variables.parse`, or the content of a file variable.
Override = str | Upload


class Slot(NamedTuple):
    """Holds the facts about a variable that decide whether a trigger can or must set it."""

    type: VariableType
    public: bool
    secret: bool
    # The variable is required and has no default, so every trigger must give it a value.
    needed: bool


def slots(project: Mapping[str, Variable], flow: Flow) -> dict[str, Slot]:
    return {
        name: Slot(
            variable.type,
            variable.public,
            variables.holds_secret(name, project, flow),
            variable.required and variable.default is None and not (variable.env or variable.file),
        )
        for name, variable in (dict(project) | flow.variables).items()
    }


def find(
    kind: Kind, flow: Flow, table: Mapping[str, Slot], request: Request
) -> dict[str, Override]:
    """Raises Invalid, naming each variable that the request gets wrong or leaves out."""
    found: dict[str, Override] = {}
    faults = []
    try:
        given = list(_given(kind, flow, table, request))
    except ValueError as error:
        raise Invalid([Fault("", str(error))]) from None
    for name, label, value in given:
        try:
            if name not in table:
                raise ValueError(f"the flow has no such variable{suggest(name, table)}")
            if table[name].secret:
                raise ValueError("a secret cannot be overridden")
            picked = request.select(value) if isinstance(value, Selector) else value
            if (override := _to_override(name, table[name].type, picked, request)) is not None:
                found[name] = override
        except ValueError as error:
            faults.append(Fault(label, str(error)))
    labels = {name: label for name, label, _ in given}
    missing = (labels.get(n, n) for n, slot in table.items() if slot.needed and n not in found)
    reported = {fault.path for fault in faults}
    faults += [Fault(label, "is required") for label in missing if label not in reported]
    if faults:
        raise Invalid(faults)
    return found


def _given(
    kind: Kind, flow: Flow, table: Mapping[str, Slot], request: Request
) -> Iterator[tuple[str, str, Selector | Found]]:
    """Yields each variable's name, its label in errors, and its value or a selector for it."""
    if kind in ("manual", "flow"):
        for name, value in start_request(request)[0].items():
            yield name, name[:100], value
        return
    mapping = flow.mapping if kind in DELIVERIES else {}
    if kind == "url":
        if forms.media_type(request.content_type) == forms.MULTIPART:
            _ = request.parts
        mapping = url_mapping(flow, table)
    implied = kind == "url" and not (flow.url_trigger and flow.url_trigger.mapping)
    for name, text in mapping.items():
        yield name, name if implied else f"{name} ({text})", selectors.parse(text)


def url_mapping(flow: Flow, table: Mapping[str, Slot]) -> dict[str, str]:
    if flow.url_trigger and flow.url_trigger.mapping is not None:
        return flow.url_trigger.mapping
    return {name: f"parameter:{name}" for name, slot in table.items() if slot.public}


def start_request(request: Request) -> tuple[dict[str, Found], dict[str, Found]]:
    """Returns the variables and the options of a manual start, sent as JSON or multipart."""
    fields: dict[str, Found] = {}
    values: dict[str, Found] = {}
    if forms.media_type(request.content_type) == forms.MULTIPART:
        for name, value in request.parts:
            own = name in ("variables", *MANUAL_OPTIONS)
            (fields if own else values)[name.removeprefix(PREFIX)] = value
    elif request.body.strip():
        fields.update(_object("the body", request.body))
    if (table := fields.pop("variables", None)) is not None:
        raw = table.raw if isinstance(table, Json) else as_text(table, request).encode()
        values.update(_object("variables", raw))
    for name in fields.keys() - MANUAL_OPTIONS:
        hint = suggest(name, ("variables", *MANUAL_OPTIONS))
        raise ValueError(f"{name[:100]}: unknown key{hint}")
    return values, fields


def _object(label: str, data: bytes) -> dict[str, Json]:
    try:
        members = json_documents.members(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ValueError(f"{label} must be a JSON object ({error})") from None
    return {name: Json(raw) for name, raw in members.items() if raw != b"null"}


def as_text(value: Found, request: Request) -> str:
    if isinstance(value, Upload):
        raise ValueError('is a file, which only a variable of type "file" takes')
    return request.as_text(value)


def _has_binary_upload(request: Request) -> bool:
    """Detects a body that cannot be read as text, though `parameterFile` can take its file."""
    if forms.media_type(request.content_type) != forms.MULTIPART:
        return False
    return not forms.is_readable(forms.decode(request.body, "utf-8"))


def _to_override(
    name: str, kind: VariableType, value: Found | None, request: Request
) -> Override | None:
    if value is None:
        return None
    if kind == "file":
        if value in ("", b""):
            return None
        # A caller's text must never become a path.
        if not isinstance(value, Upload | bytes):
            raise ValueError("must be an uploaded file")
        return value if isinstance(value, Upload) else Upload(name, value)
    if kind == "json" and isinstance(value, Json):
        value = forms.decode(value.raw, "utf-8")
    if isinstance(value, bytes) and _has_binary_upload(request):
        return None
    text = as_text(value, request)
    if kind == "text":
        return text
    # A form sends the fields that were left blank too.
    if not text or text.isspace():
        return None
    # Building the values of a large document would hold the gateway up.
    if kind != "json" or len(text) <= _LONGEST_PARSED_JSON:
        variables.parse(kind, text)
    if kind != "json":
        return text
    try:
        return json_documents.Document(text.encode()).data.decode()
    except ValueError as error:
        raise ValueError(f"must be JSON ({error})") from None
