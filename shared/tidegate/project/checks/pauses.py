"""Checks the steps `sleep` and `wait_for`."""

from datetime import UTC, datetime

from tidegate.basics.errors import Fault
from tidegate.project import templates, wake_times
from tidegate.project.checks.names import Faults, check_call, check_source
from tidegate.project.checks.step_values import check_no_secret
from tidegate.project.definitions import Flow, Project, WaitFor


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
    if not wait_for.key:
        yield Fault(f"{path}.key", 'needs the value to wait for, such as "${trigger.json.order}"')
    elif webhook and wait_for.key.partition(":")[0] == (webhook.key or "").partition(":")[0]:
        why = 'is the value to wait for, such as "${trigger.json.order}", and not a selector'
        yield Fault(f"{path}.key", why)
    yield from check_time(f"{path}.timeout", wait_for.timeout, flow, project)
