"""Checks the steps `sleep` and `wait_for`."""

from datetime import UTC, datetime

from tidegate.basics.errors import Fault
from tidegate.project import templates, wake_times
from tidegate.project.checks.names import Faults, check_call, check_source
from tidegate.project.checks.step_values import check_no_secret
from tidegate.project.definitions import Flow, Project, WaitFor, listed


def check_time(path: str, time: str, flow: Flow, project: Project) -> Faults:
    if not templates.names(time):
        yield from check_call(path, lambda: wake_times.parse(time, datetime.now(UTC), "UTC"))
    yield from check_no_secret(path, time, flow, project)


def check_wait_for(path: str, wait_for: WaitFor, flow: Flow, project: Project) -> Faults:
    name, kind = wait_for.source, "webhook" if wait_for.webhook else "topic"
    yield from check_source(path, wait_for.webhook, wait_for.topic, project)
    if (webhook := project.sources.get(name)) and not webhook.key:
        why = f'the {kind} "{name}" needs a `key`, such as "json:order", to match deliveries by'
        yield Fault(f"{path}.{kind}", why)
    values, selectors = listed(wait_for.key), webhook.key_selectors if webhook else ()
    sources = {selector.partition(":")[0] for selector in selectors}
    if not (values and all(values)):
        yield Fault(f"{path}.key", 'needs the value to wait for, such as "${trigger.json.order}"')
    elif any(value.partition(":")[0] in sources for value in values):
        why = 'is the value to wait for, such as "${trigger.json.order}", and not a selector'
        yield Fault(f"{path}.key", why)
    elif selectors and len(values) != len(selectors):
        why = f'needs one value for each selector in the `key` of "{name}": {", ".join(selectors)}'
        yield Fault(f"{path}.key", why)
    yield from check_time(f"{path}.timeout", wait_for.timeout, flow, project)
