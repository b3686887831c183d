"""Runs one step of a project file, by its kind."""

from collections.abc import Callable, Container
from copy import deepcopy
from typing import NamedTuple

from tidegate.context import Context
from tidegate.steps import command_step, flow_step, respond_step
from tidegate.steps.flow_step import StartChild
from tidegate.steps.outline import Known
from tidegate.steps.scope import Scope


class Kinds(NamedTuple):
    start_child: StartChild
    # This returns the function that "module:function" names.
    load: Callable[[str], Callable[..., object]]
    # This takes what a command writes.
    write: Callable[[bytes], None]
    # These Python steps are known to be async functions.
    async_steps: Container[str] = ()

    def run(self, known: Known, first_id: str, scope: Scope, context: Context) -> object:
        """Returns the step's result, or an awaitable for it. Only a Python step can block."""
        step = known.step
        if step.python:
            # The function gets copies, or it could change what later steps read from the trigger.
            args = deepcopy(scope.fill_json(step.args)) if step.args else {}
            return self.load(step.python)(context, **args)
        if step.flow:
            return flow_step.run(step, context, scope, self.start_child)
        if step.respond:
            respond_step.run(step.respond, context, scope)
            return None
        if step.http:
            # aiohttp is slow to import and large, and most workers never need it.
            from tidegate.steps.http import http_step

            return http_step.run(
                step.http, f"{first_id}-{context.flow}-{known.digest}", context, scope
            )
        return command_step.run(step.command or [], context, scope, self.write)
