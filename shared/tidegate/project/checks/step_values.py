"""Checks steps' names, and the placeholders that take values from steps or from the trigger."""

import re
from collections.abc import Sequence

from tidegate.basics.errors import Fault, suggest
from tidegate.project import references, templates, variables
from tidegate.project.checks.names import Faults, check_template, check_unique
from tidegate.project.definitions import Flow, Project, Step
from tidegate.project.secrets import is_secret_header

_NAME = re.compile(r"[^\s\x00-\x1f]([^\x00-\x1f]{0,198}[^\s\x00-\x1f])?")


def check_names(path: str, flow: Flow) -> Faults:
    named = [(f"{path}.steps[{index}].name", step.name) for index, step in enumerate(flow.steps)]
    yield from check_unique(zip((here for here, _ in named), flow.identities, strict=True))
    for here, name in named:
        if name is not None and not _NAME.fullmatch(name):
            yield Fault(here, "a step's name is 1 to 200 characters, with no space at either end")


def check_references(path: str, names: set[str], earlier: Sequence[Step], flow: Flow) -> Faults:
    for name in sorted(names):
        try:
            reference = references.parse(name)
        except ValueError as error:
            yield Fault(path, str(error))
            continue
        try:
            if reference:
                _check_reference(reference, earlier, flow)
        except ValueError as error:
            yield Fault(path, f"${{{name}}}: {error}")


def _check_reference(reference: references.Reference, earlier: Sequence[Step], flow: Flow) -> None:
    name, path, of_batch = reference
    if of_batch and not (flow.batch and path[:1] == ("json",)):
        raise ValueError("only a flow with `batch` has triggers.json; one alone is trigger.json")
    step = next((step for step in earlier if step.name == name), None) if name else None
    if name and step is None:
        known = [step.name for step in flow.steps if step.name]
        if name in known:
            raise ValueError(f'the step "{name}" has not run by then; only earlier ones have')
        raise ValueError(f'there is no step with the name "{name}"{suggest(name, known)}')
    if step is None or step.wait_for:
        references.check_path(path, references.OF_A_TRIGGER)
        if path[:1] == ("headers",) and is_secret_header(path[-1].lower()):
            raise ValueError("that header may carry a secret, so it is never stored")
    elif step.http:
        references.check_path(path, references.OF_A_REPLY)
    elif step.flow:
        references.check_path(path, ("triggerId", "status"))
    elif not step.python:
        raise ValueError(
            f'the step "{name}" has no result; only python, http, flow and wait_for do'
        )


def known_names(names: set[str], flow: Flow, project: Project) -> set[str]:
    """Returns the variables, and those of `names` that `check_references` answers for."""
    dotted = {name for name in names if name.startswith(("trigger.", "triggers.", "steps."))}
    return {*project.variables, *flow.variables, *variables.PROPS, *dotted}


def check_no_secret(path: str, template: object, flow: Flow, project: Project) -> Faults:
    names = templates.names(template)
    if any(variables.holds_secret(name, project.variables, flow) for name in names):
        yield Fault(path, "cannot hold a secret, because it is stored")


def check_result(path: str, flow: Flow, project: Project) -> Faults:
    try:
        names = templates.names(flow.result)
    except ValueError as error:
        yield Fault(path, str(error))
        return
    yield from check_template(path, flow.result, known_names(names, flow, project))
    yield from check_references(path, names, flow.steps, flow)
    yield from check_no_secret(path, flow.result, flow, project)
