"""Runs a worker's main loop, which takes strands from the runner."""

import gc
import os

from tidegate.steps import python_step
from tidegate.steps.calls import Call, drive
from tidegate_runner.protocol import Counts, Ready
from tidegate_runner.worker import interruption, job_cycle
from tidegate_runner.worker.marks import Marks
from tidegate_runner.worker.output import Output
from tidegate_runner.worker.shared_loop import SharedLoop
from tidegate_runner.worker.strands import Strands


def serve(output: Output, counts: Counts, memory_limit: int) -> None:
    """A flow without `concurrency` runs on the main thread, and its event loop only as needed."""
    strands = Strands(output.channel, output, counts, Marks(memory_limit))
    shared_loop = SharedLoop(strands)
    gc.freeze()
    output.channel.send(Ready())
    while True:
        while not strands.new:
            strands.listen(block=True)
        os.chdir(job_cycle.PROJECT)
        interruption.reset()
        output.is_shared = strands.new[0].job.shared
        if output.is_shared:
            shared_loop.run_until_idle()
        else:
            strand = strands.new.popleft()
            drive(strands.calls(strand), _make)
            strands.finish(strand)


def _make(call: Call) -> object:
    if not call.is_step:
        return python_step.settle(python_step.call(call.function), python_step.kept_loop)
    # Each step starts in the project's folder, even if an earlier one has left it.
    os.chdir(job_cycle.PROJECT)
    with interruption.interruptible:
        return python_step.settle(python_step.call(call.function), python_step.kept_loop)
