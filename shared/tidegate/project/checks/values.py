"""Checks the definitions of variables and secrets."""

import re

from tidegate.basics.errors import Fault
from tidegate.project import variables
from tidegate.project.checks.names import Faults, check_unique
from tidegate.project.definitions import Variable

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_DEFAULT_TYPES = {"text": (str,), "file": (str,), "number": (int, float), "boolean": (bool,)}


def check_variables(path: str, table: dict[str, Variable]) -> Faults:
    # Commands see names in upper case, so two may not differ by case alone.
    yield from check_unique((f"{path}.{name}", name.upper()) for name in table)
    for name, variable in table.items():
        here = f"{path}.{name}"
        if not _VARIABLE.fullmatch(name):
            yield Fault(here, "a variable's name is up to 64 letters, digits or _, no digit first")
        if name in variables.PROPS:
            yield Fault(here, "this name belongs to a run-time property")
        yield from (_secret if variable.type == "secret" else _plain_variable)(here, variable)


def _secret(path: str, variable: Variable) -> Faults:
    if bool(variable.env) == bool(variable.file):
        yield Fault(path, "a secret needs either env or file")
    if variable.default is not None:
        yield Fault(f"{path}.default", "a secret has no default, which would be stored")
    if variable.public:
        yield Fault(f"{path}.public", "a secret cannot be public")


def _plain_variable(path: str, variable: Variable) -> Faults:
    if variable.file is not None:
        yield Fault(path, 'file is for type = "secret"; other variables take env or a default')
    if variable.env is not None and not _VARIABLE.fullmatch(variable.env):
        yield Fault(f"{path}.env", 'must be the name of an environment variable, like "ERP_URL"')
    allowed = _DEFAULT_TYPES.get(variable.type)
    if variable.default is not None and allowed and type(variable.default) not in allowed:
        yield Fault(
            f"{path}.default",
            f'does not fit type = "{variable.type}"; the types are text, number, boolean, '
            "json and file",
        )
