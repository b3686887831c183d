"""Picks the stored values of the variables that one flow sees, secrets included."""

from collections.abc import Mapping

from msgspec import Struct

from tidegate.project import templates, variables
from tidegate.project.definitions import Flow, Variable, VariableType
from tidegate.project.secrets import Secrets, why_empty


class Value(Struct):
    """A variable's stored value, as text."""

    type: VariableType
    text: str | None
    required: bool = False
    public: bool = False
    # This is true if the variable is a secret or has one filled in.
    secret: bool = False
    why_empty: str = ""
    # These are the secrets within it, by the name of each one's variable.
    hidden: dict[str, str] = {}


def pick(project: Mapping[str, Variable], flow: Flow, secrets: Secrets) -> dict[str, Value]:
    """Reads only the secrets that the flow refers to."""

    def text_of(variable: Variable) -> str | None:
        if variable.type == "secret":
            return secrets.value(variable)
        return variables.default_text(variable)

    values = {}
    for name, variable in variables.visible(project, flow).items():
        text, sources = text_of(variable), {name: variable}
        if name in flow.variables and variable.type == "text" and text:
            sources = {other: project[other] for other in variables.default_names(variable)}
            text = templates.fill(text, lambda other, _: text_of(project[other]) or "")
        hidden = {n: text_of(v) or "" for n, v in sources.items() if v.type == "secret"}
        missing = [sources[n] for n, secret in hidden.items() if not secret]
        values[name] = Value(
            type=variable.type,
            text=None if missing else text,
            required=variable.required,
            public=variable.public,
            secret=variables.holds_secret(name, project, flow),
            why_empty=why_empty(missing[0]) if missing else "",
            hidden=hidden,
        )
    return values


def secrets_in(values: Mapping[str, Value]) -> dict[str, str]:
    return {name: text for value in values.values() for name, text in value.hidden.items() if text}
