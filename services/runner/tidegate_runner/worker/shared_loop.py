"""Runs the strands of a flow with `concurrency` side by side, on the worker's event loop."""

import asyncio
import contextlib
import gc
import importlib
import resource
from collections.abc import Awaitable, Callable

from tidegate.steps import python_step
from tidegate.steps.calls import Call
from tidegate_runner.protocol import Heard, Job
from tidegate_runner.worker import offspring
from tidegate_runner.worker.interruption import Interrupted
from tidegate_runner.worker.stalls import StallWatch
from tidegate_runner.worker.strands import Strand, Strands
from tidegate_runner.worker.threads import CycleThread, Made

# Each cycle may need a few connections, and the usual limit is 1,024 files.
_OPEN_FILES = 65_536


class SharedLoop:
    def __init__(self, strands: Strands) -> None:
        self._strands = strands
        self._tasks: dict[asyncio.Task[None], Strand] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._prepared = b""
        self._stalls = StallWatch(strands.channel, self._tasks)

    def run_until_idle(self) -> None:
        strands, loop = self._strands, python_step.kept_loop()
        self._prepare(strands.new[0].job, loop)
        self._idle = loop.create_future()
        strands.on_work = self._start_new
        self._start_new()
        with self._stalls.watching(loop):
            while not self._idle.done():
                # asyncio lets these two out of any task, also one that a step has started.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(self._idle)
        strands.on_work = None
        self._idle.result()

    def _prepare(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self._loop:
            self._loop = loop
            # With thousands of cycles in progress, the usual threshold costs a fifth of the time.
            gc.set_threshold(100_000)
            offspring.install(loop)
            loop.add_reader(self._strands.channel.fileno(), self._strands.listen)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            with contextlib.suppress(ValueError, OSError):
                wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
        # Modules are imported before the loop runs, as many expect the main thread and no loop.
        for step in job.flow.steps if job.definition != self._prepared else ():
            if step.http:
                importlib.import_module("tidegate.steps.http.http_step")
            # If this fails, the step fails in the same way, and its cycle's log says why.
            with contextlib.suppress(BaseException):
                if step.python:
                    python_step.call(self._strands.load, job.flow_id, step.python)
        self._prepared = job.definition

    def _start_new(self) -> None:
        new, loop = self._strands.new, python_step.kept_loop()
        # Once the worker is idle, its next work may be another flow's, which must be prepared.
        while new and not self._idle.done():
            strand = new.popleft()
            task = asyncio.Task(_StrandCalls(strand, self._strands).run(), loop=loop)
            self._tasks[task] = strand
            task.add_done_callback(self._finish)

    def _finish(self, task: "asyncio.Task[None]") -> None:
        strand = self._tasks.pop(task)
        try:
            task.result()
            self._strands.finish(strand)
        except BaseException as error:
            # This is Tidegate's own fault, or a step has cancelled tasks that were not its own.
            if not self._idle.done():
                self._idle.set_exception(RuntimeError(f"a strand was cut off: {error!r}"))
        if not (self._tasks or self._idle.done()):
            self._idle.set_result(None)


class _StrandCalls:
    """Makes the calls of one strand: sync ones on its thread, and all others on the loop."""

    def __init__(self, strand: Strand, strands: Strands) -> None:
        self._strand = strand
        self._strands = strands
        self._thread: CycleThread | None = None
        self._break_in: Callable[[], object] | None = None

    async def run(self) -> None:
        strand, calls = self._strand, self._strands.calls(self._strand)
        strand.on_interrupt = self._interrupt
        made = Made()
        try:
            while True:
                try:
                    call = (
                        calls.send(made.result) if made.error is None else calls.throw(made.error)
                    )
                except StopIteration:
                    return
                made = await self._make(call)
        finally:
            strand.on_interrupt = None
            if self._thread:
                self._thread.release()

    def _interrupt(self) -> None:
        self._strands.channel.send(Heard(self._strand.id))
        if self._break_in:
            self._break_in()
            if log := self._strand.log:
                # A sync step that waits for its process gets to its next line only this way.
                offspring.kill_processes(log)

    async def _make(self, call: Call) -> Made:
        if not call.is_step:
            return await self._call(call)
        if not self._strand.interrupted:
            made = await self._call(call)
            # A step that swallows the interruption does not undo it.
            if not self._strand.interrupted:
                return made
            if self._strand.log:
                await offspring.end(self._strand.log)
        return Made(error=Interrupted())

    async def _call(self, call: Call) -> Made:
        task = asyncio.current_task()
        assert task
        try:
            if call.blocks:
                self._thread = thread = self._thread or CycleThread.lease()
                self._break_in = thread.interrupt if call.is_step else None
                made = await thread.make(call.function, self._strand.log)
            else:
                made = Made(python_step.call(call.function))
            if made.result is not None and isinstance(made.result, Awaitable):
                self._break_in = task.cancel if call.is_step else None
                if call.is_step and self._strand.interrupted:
                    task.cancel()
                made = Made(await made.result)
        except BaseException as error:
            made = Made(error=error)
        self._break_in = None
        if task.cancelling():
            # A cancel that the step never met would otherwise hit the rollback.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
            task.uncancel()
        return made
