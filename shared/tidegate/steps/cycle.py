"""Runs one cycle: applies the steps to one trigger, and then commits or rolls back.

A worker and `tidegate.testing` both run cycles through this, each with its own `Host`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tidegate.bodies.flow_responses import Response
from tidegate.context import Context
from tidegate.steps import python_step
from tidegate.steps.python_step import Loop


class Host(NamedTuple):
    """Holds the callbacks that differ between a worker and a test."""

    loop: Loop
    # This gets a step's number, from 1, and a function that runs the step, and returns its result.
    watch_step: Callable[[int, Callable[[], object]], object]
    respond: Callable[[Response], None]
    # This is called with the error that ends the cycle, before the rollback.
    failed: Callable[[BaseException], None]
    rollback_failed: Callable[[BaseException], None]


def run(
    context: Context,
    steps: Sequence[Callable[[Context], object]],
    host: Host,
    *,
    auto_commit: bool = False,
) -> None:
    def call(function: Callable[..., object], *arguments: object) -> object:
        return python_step.settle(python_step.call(function, *arguments), host.loop)

    try:
        for number, step in enumerate(steps, 1):
            context.results.append(host.watch_step(number, partial(call, step, context)))
            if auto_commit or number == len(steps):
                # Commits run outside `watch_step`, so that one which has begun is not interrupted.
                while context.commits:
                    call(context.commits.pop(0))
                context.rollbacks.clear()
                if response := context.response:
                    context.response = None
                    host.respond(response)
    except BaseException as failure:
        host.failed(failure)
        while context.rollbacks:
            try:
                call(context.rollbacks.pop())
            except BaseException as further:
                host.rollback_failed(further)
