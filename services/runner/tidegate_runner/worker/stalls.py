"""Notices a step that blocks a shared event loop, and names it."""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from tidegate_runner.protocol import Delayed
from tidegate_runner.worker import job_cycle
from tidegate_runner.worker.channel import Channel
from tidegate_runner.worker.output import CycleLog, cycle_log
from tidegate_runner.worker.strands import Strand

_LOOK_SECONDS = 0.25
# A step is named once it has been found at the same place in this many looks.
_NAMED_AFTER = 6


class StallWatch:
    def __init__(self, channel: Channel, tasks: Mapping["asyncio.Task[None]", Strand]) -> None:
        self._channel = channel
        self._tasks = tasks
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started_by = WeakKeyDictionary[asyncio.Task[Any], CycleLog | None]()
        self._answered = True
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def watching(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="tidegate-stalls", daemon=True)
            self._thread.start()
        self._loop, self._answered = loop, True
        try:
            yield
        finally:
            self._loop = None

    def create_task(
        self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any
    ) -> "asyncio.Task[Any]":
        """Serves as the loop's task factory, to note which cycle has started each task."""
        task = asyncio.Task(work, loop=loop, **options)
        self._started_by[task] = cycle_log.get()
        return task

    def _strand_of(self, task: "asyncio.Task[Any] | None") -> Strand | None:
        if task is None or task in self._tasks:
            return self._tasks.get(task) if task else None
        log = self._started_by.get(task)
        strands = list(self._tasks.values()) if log and log.is_open else []
        return next((strand for strand in strands if strand.log is log), None)

    def _answer(self) -> None:
        self._answered = True

    def _watch(self) -> None:
        suspect, looks = None, 0
        while True:
            time.sleep(_LOOK_SECONDS)
            if (loop := self._loop) is None:
                continue
            if self._answered:
                self._answered, suspect = False, None
                loop.call_soon_threadsafe(self._answer)
                continue
            task = asyncio.current_task(loop)
            # Without a culprit that will run out of time, no one gains any, or none would end.
            if strand := self._strand_of(task):
                self._channel.send(Delayed(_LOOK_SECONDS, strand.id))
            suspect, looks = task, looks + 1 if task is suspect else 1
            if looks == _NAMED_AFTER:
                _name(strand)


def _name(strand: Strand | None) -> None:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = [frame for frame in stack if frame.filename.startswith(job_cycle.PROJECT)]
    own = [frame for frame in own if "site-packages" not in frame.filename]
    frame = (own or stack)[-1]
    place = f"{frame.filename.removeprefix(job_cycle.PROJECT + '/')}, line {frame.lineno}"
    advice = "all other cycles of the flow wait; await that call, or make the step a plain `def`"
    if strand and (log := strand.log) and (number := log.step):
        step = f"Step {number} ({strand.job.flow.steps[number - 1].label})"
        text = f"{step} blocks the event loop at {place}: {advice}"
        log.write("WARNING", text)
    else:
        text = f"A task blocks the event loop at {place}: {advice}"
    # This thread belongs to no cycle, so the runner's own log gets the line too.
    print(text, file=sys.__stderr__, flush=True)
