"""The rules that a well-shaped project must also meet."""

from collections import Counter

from tidegate.basics.errors import Fault, Invalid
from tidegate.project import variables
from tidegate.project.checks.addresses import (
    check_mapping,
    check_selector,
    check_token,
    check_url_trigger,
    check_webhook,
)
from tidegate.project.checks.names import (
    Faults,
    check_known,
    check_name,
    check_template,
    check_timezone,
    check_unique,
)
from tidegate.project.checks.schedules import check_plan, check_schedule
from tidegate.project.checks.steps import check_loops, check_step
from tidegate.project.checks.values import check_variables
from tidegate.project.definitions import Flow, Project

MAX_STEPS = 200


def check(project: Project) -> None:
    if faults := list(_project(project)):
        raise Invalid(faults)


def _project(project: Project) -> Faults:
    yield from check_timezone("timezone", project.timezone)
    if project.dedupe_window < 1:
        yield Fault("policies.dedupe_window", "must be at least 1s")
    yield from check_variables("variables", project.variables)
    for name, webhook in project.webhooks.items():
        yield from check_name(f"webhooks.{name}", name)
        yield from check_webhook(f"webhooks.{name}", webhook, project)
    yield from check_unique((f"webhooks.{n}.path", w.path) for n, w in project.webhooks.items())
    for name, flow in project.flows.items():
        yield from check_name(f"flows.{name}", name)
        yield from _flow(f"flows.{name}", flow, project)
    triggers = ((name, flow.url_trigger) for name, flow in project.flows.items())
    yield from check_unique((f"flows.{name}.url_trigger.id", t.id) for name, t in triggers if t)
    for name, reader in project.readers.items():
        yield from check_token(f"readers.{name}.token", reader.token, project.variables)
        for flow_name in reader.flows or ():
            yield from check_known(f"readers.{name}.flows", "flow", flow_name, project.flows)
    yield from _replies(project)
    yield from check_loops(project)
    yield from check_plan(project)


def _flow(path: str, flow: Flow, project: Project) -> Faults:
    if flow.webhook is not None:
        yield from check_known(f"{path}.webhook", "webhook", flow.webhook, project.webhooks)
    elif flow.mapping:
        yield Fault(f"{path}.mapping", "is for a webhook; a URL trigger has url_trigger.mapping")
    yield from check_variables(f"{path}.variables", flow.variables)
    for name, variable in flow.variables.items():
        here = f"{path}.variables.{name}"
        if variable.type != "text":
            continue
        yield from check_template(f"{here}.default", variable.default, set(project.variables))
        if variable.public and variables.holds_secret(name, project.variables, flow):
            yield Fault(f"{here}.public", "a variable that holds a secret cannot be public")
    yield from check_mapping(f"{path}.mapping", flow.mapping, flow, project)
    if flow.url_trigger:
        yield from check_url_trigger(f"{path}.url_trigger", flow.url_trigger, flow, project)
    yield from check_schedule(path, flow, project)
    yield from _control(path, flow, project)
    for name in flow.secrets:
        yield from check_known(f"{path}.secrets", "project variable", name, project.variables)
    if not 0 < len(flow.steps) <= MAX_STEPS:
        yield Fault(f"{path}.steps", f"a flow has 1 to {MAX_STEPS} steps")
    for index, step in enumerate(flow.steps):
        yield from check_step(f"{path}.steps[{index}]", step, flow, project)


def _control(path: str, flow: Flow, project: Project) -> Faults:
    if flow.on_failure is not None:
        yield from check_known(f"{path}.on_failure", "flow", flow.on_failure, project.flows)
    for selector, wanted in flow.when.items():
        yield from check_selector(f"{path}.when", selector)
        values = wanted if isinstance(wanted, list) else [wanted]
        if not values or not all(isinstance(value, str | int | float) for value in values):
            yield Fault(
                f"{path}.when", f'"{selector}" takes text, a number, true or false, or a list'
            )
        for name in project.variables | flow.variables:
            if any(f"${{{name}}}" in str(value) for value in values):
                yield Fault(
                    f"{path}.when",
                    f'"{selector}" is compared as written, so ${{{name}}} is not filled in; '
                    "to guard a webhook with a secret, use token or verify",
                )
    webhook = project.webhooks.get(flow.webhook or "")
    if webhook and flow.schedule and webhook.lanes > 1:
        yield Fault(
            f"{path}.schedule", "a flow on a schedule cannot take from a webhook with lanes"
        )
    if webhook and flow.schedule and webhook.reply == "flow":
        yield Fault(f"{path}.schedule", 'a webhook with reply = "flow" needs an instant flow')


def _replies(project: Project) -> Faults:
    fed = Counter(flow.webhook for flow in project.flows.values())
    for name, webhook in project.webhooks.items():
        if webhook.reply == "flow" and fed[name] > 1:
            yield Fault(
                f"webhooks.{name}.reply", f'"flow" needs one flow, and it feeds {fed[name]}'
            )
