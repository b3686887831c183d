"""Checks the values that this machine gives a project's variables."""

from tidegate.basics.errors import Fault
from tidegate.project import templates, tokens, variables
from tidegate.project.definitions import Project
from tidegate.project.environment import Unreadable
from tidegate.project.secrets import Secrets


def faults(project: Project, secrets: Secrets) -> list[Fault]:
    """Finds the tokens that no sender could match, and values that would fail every cycle."""
    found = []
    for path, token in tokens.of(project).items():
        secret = templates.sole_name(token or "") or ""
        variable = project.variables.get(secret)
        if variable and secrets.value(variable) is None:
            message = f'the secret "{secret}" has no value: {secrets.why_empty(variable)}'
            found.append(Fault(path, message))
    return found + _unreadable(project, secrets)


def warnings(project: Project, secrets: Secrets) -> list[str]:
    """These are no faults, since the machine that checks need not be the one that runs steps."""
    unreadable = _unreadable(project, secrets)
    found, spoilt = list(map(str, unreadable)), {fault.path for fault in unreadable}
    for path, variable in project.every_variable.items():
        is_secret = variable.type == "secret"
        is_needed = is_secret or (variable.env and variable.default is None and path not in spoilt)
        if is_needed and secrets.value(variable) is None:
            what = f'the {"secret" if is_secret else "variable"} "{path.rpartition(".")[2]}"'
            found.append(f"{what} has no value here: {secrets.why_empty(variable)}")
    return found


def _unreadable(project: Project, secrets: Secrets) -> list[Fault]:
    found = []
    for path, variable in project.every_variable.items():
        try:
            if variable.type != "secret":
                variables.from_environment(variable, secrets.environment)
        except Unreadable as error:
            found.append(Fault(path, str(error)))
    return found
