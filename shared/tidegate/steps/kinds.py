"""Runs one step of a project file, by its kind."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from tidegate.context import Context
from tidegate.project.definitions import Step
from tidegate.steps import command_step, flow_step, respond_step
from tidegate.steps.errors import BadInput
from tidegate.steps.flow_step import StartChild
from tidegate.steps.json_values import MAX_DEPTH
from tidegate.steps.outline import OutlinedStep
from tidegate.steps.scope import Scope


@dataclass(slots=True)
class Kinds:
    start_child: StartChild
    # This returns the function that "module:function" names.
    load: Callable[[str], Callable[..., object]]
    # This takes what a command writes.
    write: Callable[[bytes], None]
    # Commands inherit this.
    environment: Mapping[str, str]
    # These Python steps are known to be async functions.
    async_steps: Container[str] = ()

    def run(self, known: OutlinedStep, first_id: str, scope: Scope, context: Context) -> object:
        """Returns the step's result, or an awaitable for it. Only a Python step can block."""
        step = known.step
        if step.python:
            return self.load(step.python)(context, **(_args(step, scope) if step.args else {}))
        if step.flow:
            return flow_step.run(step, context, scope, self.start_child)
        if emit := step.emit:
            context.emit(emit.topic, scope.fill_json(emit.body), emit.id and scope.fill(emit.id))
            return None
        if step.respond:
            respond_step.run(step.respond, context, scope)
            return None
        if step.http:
            # aiohttp is slow to import and large, and most workers never need it.
            from tidegate.steps.http import http_step

            return http_step.run(
                step.http, known.idempotency_key(first_id, context.flow), context, scope
            )
        return command_step.run(step.command or [], context, scope, self.write, self.environment)


def _args(step: Step, scope: Scope) -> dict[str, Any]:
    """Gives copies of tables and lists, or the function could change what later steps read."""

    def copy(value: Any, room: int) -> Any:
        if room == 0:
            raise BadInput(f"args are nested more than {MAX_DEPTH} deep")
        if type(value) is dict:
            return {key: copy(item, room - 1) for key, item in value.items()}
        return [copy(item, room - 1) for item in value] if type(value) is list else value

    return dict(copy(scope.fill_json(step.args), MAX_DEPTH))
