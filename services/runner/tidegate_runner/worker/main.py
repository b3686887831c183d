"""Starts a worker: takes over its output and its imports, and then serves the runner."""

import faulthandler
import os
import sys

# Steps count on asyncio and what it loads, so no file of the project may stand in for those.
from tidegate.steps import project_imports, python_step  # noqa: F401
from tidegate_runner.protocol import Counts
from tidegate_runner.worker import interruption
from tidegate_runner.worker.channel import Channel
from tidegate_runner.worker.output import Output


def _pass_over_breakpoint(*_: object, **__: object) -> None:
    """A worker has no terminal, so the debugger would end at once and fail the step."""
    print("Passed over a breakpoint(). It stops under `tidegate try`.")


def main() -> None:
    channel = Channel()
    faulthandler.enable(2)
    interruption.install()
    memory_limit, shared = int(sys.argv.pop()), int(sys.argv.pop())
    counts = Counts(shared)
    os.close(shared)
    output = Output(channel, int(sys.argv.pop()))
    output.install()
    sys.breakpointhook = _pass_over_breakpoint
    project_imports.install_from(int(sys.argv.pop()))
    # This comes last, so that a project's `queue.py` or `resource.py` stays the project's.
    from tidegate_runner.worker.serving import serve

    serve(output, counts, memory_limit)


if __name__ == "__main__":
    main()
