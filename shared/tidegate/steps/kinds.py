"""Runs one step of a project file, by its kind."""

from collections.abc import Callable
from typing import NamedTuple

from tidegate.context import Context
from tidegate.project.definitions import Step
from tidegate.steps import command_step, flow_step, python_step, respond_step
from tidegate.steps.flow_step import StartChild
from tidegate.steps.scope import Scope


class Kinds(NamedTuple):
    start_child: StartChild
    # This returns the name under which one of the project's modules is imported.
    module_name: Callable[[str], str]

    def run(self, step: Step, number: int, scope: Scope, context: Context) -> object:
        """Returns the step's result, or an awaitable for it."""
        if step.python:
            return python_step.load(step.python, self.module_name)(context)
        if step.flow:
            return flow_step.run(step, context, scope, self.start_child)
        if step.respond:
            respond_step.run(step.respond, context, scope)
        elif step.http:
            # aiohttp is slow to import and large, and most workers never need it.
            from tidegate.steps.http import http_step

            return http_step.run(step.http, number, context, scope)
        else:
            command_step.run(step.command or [], context, scope)
        return None
