"""Runs one step of a project file, by its kind."""

from collections.abc import Callable
from typing import NamedTuple

from tidegate.context import Context
from tidegate.project.definitions import Step
from tidegate.steps import command_step, flow_step, respond_step
from tidegate.steps.flow_step import StartChild
from tidegate.steps.scope import Scope


class Kinds(NamedTuple):
    start_child: StartChild
    # This returns the function that "module:function" names.
    load: Callable[[str], Callable[[Context], object]]
    # This takes what a command writes.
    write: Callable[[bytes], None]

    def run(self, step: Step, number: int, scope: Scope, context: Context) -> object:
        """Returns the step's result, or an awaitable for it. Only a Python step can block."""
        if step.python:
            return self.load(step.python)(context)
        if step.flow:
            return flow_step.run(step, context, scope, self.start_child)
        if step.respond:
            respond_step.run(step.respond, context, scope)
            return None
        if step.http:
            # aiohttp is slow to import and large, and most workers never need it.
            from tidegate.steps.http import http_step

            return http_step.run(step.http, number, context, scope)
        return command_step.run(step.command or [], context, scope, self.write)
