"""Knows the tasks, threads, processes and calls in pools that each cycle has started.

An interrupted attempt is not dead while one of them goes on, and its key must wait until then.
"""

import asyncio
import functools
import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor, thread
from typing import Any

from tidegate.basics.processes import is_running, kill_tree
from tidegate_runner.worker.output import CycleLog, cycle_log

# This is for `asyncio.to_thread`. The default has so few threads that cycles would queue for it.
_MOST_THREADS = 10_000
_PRUNED_EVERY = 1024
_LOOK_SECONDS = 0.02


def install(loop: asyncio.AbstractEventLoop) -> None:
    _watch_constructors()
    loop.set_task_factory(_create_task)
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS, "asyncio"))


@functools.cache
def _watch_constructors() -> None:
    """Python has no hook for these, and steps bring pools and libraries of their own."""
    for kind in (Future, threading.Thread, subprocess.Popen):
        setattr(kind, "__init__", _noting(vars(kind)["__init__"]))  # noqa: B010


def _noting(construct: Any) -> Any:
    @functools.wraps(construct)
    def construct_and_note(made: Any, *arguments: Any, **named: Any) -> None:
        construct(made, *arguments, **named)
        _note(made)

    return construct_and_note


def _create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> "asyncio.Task[Any]":
    _note(task := asyncio.Task(work, loop=loop, **options))
    return task


def _note(made: object) -> None:
    if (log := cycle_log.get()) and log.is_open:
        if len(log.offspring) % _PRUNED_EVERY == _PRUNED_EVERY - 1:
            log.offspring = [one for one in log.offspring if not _is_over(one)]
        log.offspring.append(made)


def _is_over(one: Any) -> bool:
    if isinstance(one, subprocess.Popen):
        # Polling could take the exit status from whoever waits for it.
        return one.returncode is not None or not is_running(one.pid)
    if isinstance(one, threading.Thread):
        # A pool's thread outlives the call for which it was started, and so does one of ours.
        pooled = vars(one).get("_target") is vars(thread)["_worker"]
        return pooled or one.name.startswith("tidegate-") or not one.is_alive()
    return bool(one.done())


def kill_processes(log: CycleLog) -> None:
    for one in list(log.offspring):
        if isinstance(one, subprocess.Popen) and not _is_over(one):
            kill_tree(one.pid)


async def end(log: CycleLog) -> None:
    """Waits for all that an interrupted cycle has started. Other cycles may need its tasks."""
    while not all(map(_is_over, list(log.offspring))):
        kill_processes(log)
        await asyncio.sleep(_LOOK_SECONDS)
