"""Notices a step that blocks a shared event loop, and names it."""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from tidegate_runner.protocol import Delayed
from tidegate_runner.worker import job_cycle
from tidegate_runner.worker.channel import Channel
from tidegate_runner.worker.strands import Strand

_LOOK_SECONDS = 0.25
# A step is named once this many looks have found the loop blocked.
_NAMED_AFTER = 6


class StallWatch:
    def __init__(self, channel: Channel, tasks: Mapping["asyncio.Task[None]", Strand]) -> None:
        self._channel = channel
        self._tasks = tasks
        self._loop: asyncio.AbstractEventLoop | None = None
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

    def _strand_of(self, task: "asyncio.Task[Any] | None") -> Strand | None:
        if task is None or task in self._tasks:
            return self._tasks.get(task) if task else None
        strands = list(self._tasks.values())
        return next((one for one in strands if one.log and task in one.log.offspring), None)

    def _answer(self) -> None:
        self._answered = True

    def _watch(self) -> None:
        # Many short stalls add up like a long one, unless the loop mostly answers in between.
        stalled = 0.0
        while True:
            time.sleep(_LOOK_SECONDS)
            if (loop := self._loop) is None:
                continue
            if self._answered:
                self._answered, stalled = False, max(stalled - 0.5, 0)
                loop.call_soon_threadsafe(self._answer)
                continue
            # Without a culprit that will run out of time, no one gains any, or none would end.
            if strand := self._strand_of(asyncio.current_task(loop)):
                self._channel.send(Delayed(_LOOK_SECONDS, strand.id))
            if (stalled := stalled + 1) >= _NAMED_AFTER and (frame := _users_frame()):
                _name(strand, frame)
                stalled = 0


def _users_frame() -> traceback.FrameSummary | None:
    """Returns the line at which a step is. None means that the loop is merely busy."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = [frame for frame in stack if frame.filename.startswith(job_cycle.PROJECT)]
    own = [frame for frame in own if "site-packages" not in frame.filename]
    # A step from an installed package is the first code that is neither ours nor Python's.
    installed = (frame for frame in stack if _is_installed_step(frame.filename))
    return own[-1] if own else next(installed, None)


def _is_installed_step(filename: str) -> bool:
    package = filename.partition("site-packages/")[2].partition("/")[0]
    return bool(package) and not package.startswith(("tidegate", "aiohttp", "yarl", "multidict"))


def _name(strand: Strand | None, frame: traceback.FrameSummary) -> None:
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
