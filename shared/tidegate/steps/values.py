"""Picks the stored values of the variables that one flow sees, secrets included."""

from collections.abc import Mapping

from msgspec import Struct

from tidegate.project import templates, variables
from tidegate.project.definitions import Flow, Variable, VariableType
from tidegate.project.environment import Unreadable
from tidegate.project.secrets import Secrets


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

    @property
    def is_needed(self) -> bool:
        """Tells whether a trigger is at fault if it gives no value, and not the installation."""
        return self.required and self.text is None and not (self.secret or self.why_empty)


def pick(project: Mapping[str, Variable], flow: Flow, secrets: Secrets) -> dict[str, Value]:
    """Reads only the secrets that the flow refers to."""
    values = {}
    for name, variable in variables.visible(project, flow).items():
        try:
            values[name] = _value(name, variable, project, flow, secrets)
        except Unreadable as error:
            # No cycle may go on with the default, which could be another installation's value.
            values[name] = Value(variable.type, None, True, variable.public, why_empty=str(error))
    return values


def _value(
    name: str, variable: Variable, project: Mapping[str, Variable], flow: Flow, secrets: Secrets
) -> Value:
    def text_of(one: Variable) -> str | None:
        if one.type == "secret":
            return secrets.value(one)
        return variables.from_environment(one, secrets.environment) or variables.default_text(one)

    text, sources = text_of(variable), {name: variable}
    # Each is read once, so that the secret in use is the one that is masked.
    texts = {name: text}
    is_template = name in flow.variables and variable.type == "text"
    if text and is_template and not variables.from_environment(variable, secrets.environment):
        sources = {other: project[other] for other in variables.default_names(variable)}
        texts = {other: text_of(one) for other, one in sources.items()}
        text = templates.fill(text, lambda other, _: texts[other] or "")
    hidden = {n: texts[n] or "" for n, v in sources.items() if v.type == "secret"}
    missing = [sources[n] for n, secret in hidden.items() if not secret]
    missing += [variable] if variable.env and text is None else []
    return Value(
        type=variable.type,
        text=None if missing else text,
        required=variable.required,
        public=variable.public,
        secret=variables.holds_secret(name, project, flow),
        why_empty=secrets.why_empty(missing[0]) if missing else "",
        hidden=hidden,
    )


def secrets_in(values: Mapping[str, Value]) -> dict[str, str]:
    return {name: text for value in values.values() for name, text in value.hidden.items() if text}
