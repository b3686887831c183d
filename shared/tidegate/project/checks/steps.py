"""Checks a flow's steps, and that flows do not start each other in a loop."""

import graphlib
import re

from tidegate.basics.errors import Fault
from tidegate.bodies import flow_responses
from tidegate.project import overrides, templates, variables
from tidegate.project.checks import pauses, step_values
from tidegate.project.checks.http import check_http
from tidegate.project.checks.names import Faults, check_call, check_known, check_template
from tidegate.project.definitions import STEP_KINDS, Flow, Project, Respond, Step

_PYTHON = re.compile(r"[\w-]+(?:\.[\w-]+)*:\w+")


def check_step(path: str, index: int, flow: Flow, project: Project) -> Faults:
    step = flow.steps[index]
    if sum(getattr(step, kind) is not None for kind in STEP_KINDS) != 1:
        yield Fault(path, f"a step has exactly one of {', '.join(STEP_KINDS)}")
    if step.python is not None and not _PYTHON.fullmatch(step.python):
        yield Fault(f"{path}.python", 'must be "module:function", such as "shop:import_order"')
    try:
        used = variables.step_names(step)
    except ValueError as error:
        yield Fault(path, str(error))
        return
    known = step_values.known_names(used, flow, project)
    yield from step_values.check_references(path, used, flow.steps[:index], flow)
    yield from _options(path, step, known)
    if step.sleep is not None:
        yield from check_template(f"{path}.sleep", step.sleep, known)
        yield from pauses.check_time(f"{path}.sleep", step.sleep, flow, project)
    if emit := step.emit:
        yield from check_known(f"{path}.emit.topic", "topic", emit.topic, project.topics)
        yield from check_template(f"{path}.emit", [emit.body, emit.id], known)
        yield from step_values.check_no_secret(f"{path}.emit", emit.body, flow, project)
    if wait_for := step.wait_for:
        yield from check_template(f"{path}.wait_for", [wait_for.key, wait_for.timeout], known)
        yield from pauses.check_wait_for(f"{path}.wait_for", wait_for, flow, project)
    if step.command is not None:
        if not step.command or not step.command[0]:
            yield Fault(f"{path}.command", "needs the program to run as its first item")
        yield from check_template(f"{path}.command", step.command, known)
    if step.respond:
        faults = list(check_respond(f"{path}.respond", step.respond, known))
        names = () if faults else templates.names([step.respond.headers, step.respond.body])
        yield from faults
        if any(variables.holds_secret(name, project.variables, flow) for name in names):
            yield Fault(f"{path}.respond", "a reply cannot hold a secret")
    if step.flow is not None:
        faults = list(check_template(f"{path}.variables", step.variables, known))
        yield from faults or _flow_step(path, step, flow, project)
    elif step.variables or step.wait:
        yield Fault(path, "variables and wait go with a flow step")
    if step.http:
        yield from check_http(f"{path}.http", step.http, known, flow, project)


def _options(path: str, step: Step, known: set[str]) -> Faults:
    for key, condition in (("if", step.if_), ("unless", step.unless)):
        if condition is not None and templates.sole_name(condition) is None:
            why = 'takes one "${...}" and nothing else; work out anything more in a Python step'
            yield Fault(f"{path}.{key}", why)
        else:
            yield from check_template(f"{path}.{key}", condition, known)
    yield from check_template(f"{path}.args", step.args, known)
    if step.args and step.python is None:
        yield Fault(f"{path}.args", "go with a python step")
    if step.once and step.python:
        yield Fault(f"{path}.once", "is not for Python; call ctx.once, or set auto_commit")
    elif step.once is not None and (step.is_pause or step.respond or step.emit):
        yield Fault(f"{path}.once", "goes with an http, command or flow step")


def check_respond(path: str, respond: Respond, known: set[str]) -> Faults:
    yield from check_template(path, [respond.headers, respond.body], known)
    # Headers are checked only up to their first variable, whose value only a cycle knows.
    headers = {name: value.partition("${")[0] for name, value in respond.headers.items()}
    yield from check_call(path, lambda: flow_responses.build(respond.status, headers, respond.body))


def _flow_step(path: str, step: Step, flow: Flow, project: Project) -> Faults:
    child = project.flows.get(step.flow or "")
    if child is None:
        yield from check_known(f"{path}.flow", "flow", step.flow or "", project.flows)
        return
    table = overrides.slots(project.variables, child)
    for name, template in step.variables.items():
        here = f"{path}.variables.{name}"
        yield from check_known(here, f'variable of "{step.flow}" named', name, table)
        if name in table and table[name].secret:
            yield Fault(here, "a secret cannot be overridden")
        used = templates.names(template)
        if any(variables.holds_secret(other, project.variables, flow) for other in used):
            why = "a secret cannot be passed on, which would store it; let that flow refer to it"
            yield Fault(here, why)
    for name, slot in table.items():
        if slot.needed and name not in step.variables:
            yield Fault(f"{path}.variables.{name}", f'is required by "{step.flow}"')


def check_loops(project: Project) -> Faults:
    starts = {
        name: list(filter(None, [flow.on_failure, *(s.flow for s in flow.steps)]))
        for name, flow in project.flows.items()
    }
    try:
        graphlib.TopologicalSorter(starts).prepare()
    except graphlib.CycleError as error:
        loop = error.args[1][::-1]
        yield Fault(f"flows.{loop[0]}", f"flows start each other in a loop: {' -> '.join(loop)}")
