"""Starts another flow. The runner does the storing and waiting, because a worker has no broker."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from tidegate.basics.statuses import Status
from tidegate.bodies import encoding, forms
from tidegate.context import Context
from tidegate.project import overrides, templates
from tidegate.project.definitions import Step
from tidegate.steps.errors import StepFailed
from tidegate.steps.scope import Scope


class ChildWanted(Struct, array_like=True):
    """The body holds the other flow's variables as a multipart form."""

    flow: str
    content_type: str
    body: bytes
    from_caller: list[str]
    wait: bool


class ChildResult(Struct, array_like=True):
    trigger_id: str
    status: Status
    error: str | None = None
    # A rehearsal only pretends to start the flow.
    is_real: bool = True


StartChild = Callable[[ChildWanted], Awaitable[ChildResult]]


async def run(step: Step, context: Context, scope: Scope, start: StartChild) -> dict[str, Any]:
    values = {name: scope.fill_json(template) for name, template in step.variables.items()}
    files = {name: value for name, value in values.items() if isinstance(value, Path)}
    plain = {name: value for name, value in values.items() if name not in files}
    fields: list[forms.Part] = [("variables", encoding.as_json(plain))]
    # Files are sent by content, not by path, because the other flow may run later and elsewhere.
    for name, path in files.items():
        fields.append((overrides.PREFIX + name, forms.Upload(path.name, path.read_bytes())))
    from_caller = [
        n for n, t in step.variables.items() if any(map(scope.is_from_caller, templates.names(t)))
    ]
    child = await start(ChildWanted(step.flow or "", *forms.encode(fields), from_caller, step.wait))
    if child.error:
        raise StepFailed(child.error)
    say = context.warn if child.status is Status.WARNING else context.log
    if child.is_real:
        say(f"Flow {step.flow}: trigger {child.trigger_id} is {child.status}")
    return {"triggerId": child.trigger_id, "status": child.status.value}
