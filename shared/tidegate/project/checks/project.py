"""Runs every check on a project whose keys and types are already known to be right."""

from collections import Counter

from tidegate.basics import times
from tidegate.basics.errors import Fault, Invalid
from tidegate.project import tokens, variables
from tidegate.project.checks import (
    addresses,
    gathering,
    names,
    schedules,
    step_values,
    steps,
    values,
)
from tidegate.project.checks.names import Faults
from tidegate.project.definitions import ADMIN, Flow, Project

MAX_STEPS = 200


def check(project: Project) -> None:
    if faults := list(_project(project)):
        raise Invalid(faults)


def _project(project: Project) -> Faults:
    yield from names.check_call("timezone", lambda: times.zone(project.timezone))
    if project.dedupe_window < 1:
        yield Fault("policies.dedupe_window", "must be at least 1s")
    yield from values.check_variables("variables", project.variables)
    for name, webhook in project.webhooks.items():
        yield from names.check_name(f"webhooks.{name}", name)
        yield from addresses.check_webhook(f"webhooks.{name}", webhook, project)
    for name, topic in project.topics.items():
        yield from names.check_name(f"topics.{name}", name)
        yield from addresses.check_webhook(f"topics.{name}", topic.as_webhook, project)
        if name in project.webhooks:
            yield Fault(f"topics.{name}", "a webhook has this name already")
    paths = ((f"webhooks.{name}.path", webhook.path) for name, webhook in project.webhooks.items())
    yield from names.check_unique(paths)
    for name, flow in project.flows.items():
        yield from names.check_name(f"flows.{name}", name)
        yield from _flow(f"flows.{name}", flow, project)
    triggers = ((name, flow.url_trigger) for name, flow in project.flows.items())
    yield from names.check_unique((f"flows.{n}.url_trigger.id", t.id) for n, t in triggers if t)
    for name, reader in project.readers.items():
        yield from addresses.check_token(f"readers.{name}.token", reader.token, project.variables)
        for allowed in reader.flows or ():
            yield from names.check_known(f"readers.{name}.flows", "flow", allowed, project.flows)
        for allowed in reader.topics:
            yield from names.check_known(f"readers.{name}.topics", "topic", allowed, project.topics)
    yield from _users(project)
    yield from _responding_webhooks(project)
    yield from steps.check_loops(project)
    yield from schedules.check_plan(project)


def _users(project: Project) -> Faults:
    whose = {tokens.seal(one).token: f"readers.{name}" for name, one in project.readers.items()}
    for name, user in project.users.items():
        path = f"users.{name}"
        yield from names.check_name(path, name)
        if name == ADMIN:
            yield Fault(path, "this name stands for whoever has the admin token")
        yield from addresses.check_token(f"{path}.token", user.token, project.variables)
        if (other := whose.setdefault(tokens.seal(user).token, path)) != path:
            yield Fault(f"{path}.token", f"{other} has it too, so no act could be told apart")


def _flow(path: str, flow: Flow, project: Project) -> Faults:
    if flow.webhook is not None or flow.topic is not None:
        yield from names.check_source(path, flow.webhook, flow.topic, project)
    elif flow.mapping:
        yield Fault(f"{path}.mapping", "is for a webhook; a URL trigger has url_trigger.mapping")
    yield from values.check_variables(f"{path}.variables", flow.variables)
    for name, variable in flow.variables.items():
        here = f"{path}.variables.{name}"
        if variable.type != "text":
            continue
        yield from names.check_template(f"{here}.default", variable.default, set(project.variables))
        if variable.public and variables.holds_secret(name, project.variables, flow):
            yield Fault(f"{here}.public", "a variable that holds a secret cannot be public")
        if variable.env and variables.holds_secret(name, project.variables, flow):
            yield Fault(
                f"{here}.env", 'a variable that holds a secret needs type = "secret" for this'
            )
    yield from addresses.check_mapping(f"{path}.mapping", flow.mapping, flow, project)
    if trigger := flow.url_trigger:
        yield from addresses.check_url_trigger(f"{path}.url_trigger", trigger, flow, project)
    yield from schedules.check_schedule(path, flow, project)
    yield from _run_conditions(path, flow, project)
    yield from gathering.check_gathering(path, flow, project)
    for name in flow.secrets:
        yield from names.check_known(f"{path}.secrets", "project variable", name, project.variables)
    if not 0 < len(flow.steps) <= MAX_STEPS:
        yield Fault(f"{path}.steps", f"a flow has 1 to {MAX_STEPS} steps")
    yield from step_values.check_names(path, flow)
    for index in range(len(flow.steps)):
        yield from steps.check_step(f"{path}.steps[{index}]", index, flow, project)
    yield from step_values.check_result(f"{path}.result", flow, project)


def _run_conditions(path: str, flow: Flow, project: Project) -> Faults:
    if flow.on_failure is not None:
        yield from names.check_known(f"{path}.on_failure", "flow", flow.on_failure, project.flows)
    for selector, wanted in flow.when.items():
        yield from addresses.check_selector(f"{path}.when", selector)
        options = wanted if isinstance(wanted, list) else [wanted]
        if not options or not all(isinstance(value, str | int | float) for value in options):
            why = f'"{selector}" takes text, a number, true or false, or a list'
            yield Fault(f"{path}.when", why)
        for name in project.variables | flow.variables:
            if any(f"${{{name}}}" in str(value) for value in options):
                yield Fault(
                    f"{path}.when",
                    f'"{selector}" is compared as written, so ${{{name}}} is not filled in; '
                    "to guard a webhook with a secret, use token or verify",
                )
    webhook = project.sources.get(flow.source or "")
    if webhook and flow.concurrency and flow.concurrency < webhook.lanes:
        why = (
            f"is shared among the {webhook.lanes} lanes of {flow.source}, and each needs at least 1"
        )
        yield Fault(f"{path}.concurrency", why)
    if webhook and flow.schedule and webhook.lanes > 1:
        why = "a flow on a schedule cannot take from a webhook or topic with lanes"
        yield Fault(f"{path}.schedule", why)
    if webhook and flow.schedule and webhook.reply == "flow":
        yield Fault(f"{path}.schedule", 'a webhook with reply = "flow" needs an instant flow')


def _responding_webhooks(project: Project) -> Faults:
    fed = Counter(flow.webhook for flow in project.flows.values())
    for name, webhook in project.webhooks.items():
        if webhook.reply == "flow" and fed[name] > 1:
            why = f'"flow" needs one flow, and it feeds {fed[name]}'
            yield Fault(f"webhooks.{name}.reply", why)
