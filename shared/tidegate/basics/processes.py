"""Finds and kills what a process has started."""

import contextlib
import os
import signal
from collections.abc import Sequence

import psutil


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def in_session(leader: int) -> list[int]:
    """Lists the other processes of a session, which stay in it after their parent has gone."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            found += [pid] if pid not in (0, leader) and os.getsid(pid) == leader else []
    return found


def kill_tree(pid: int, known: Sequence[psutil.Process] = ()) -> None:
    """Kills a process with its group and session, and descendants that have left those."""
    processes = [*known, *descendants(pid)]
    kill_group(pid)
    with contextlib.suppress(psutil.Error):
        # It may lead no group of its own.
        processes.append(psutil.Process(pid))
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_group(pid: int) -> None:
    """Kills the group that a process leads, and every other group of its session."""
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    for other in in_session(pid):
        with contextlib.suppress(OSError):
            os.killpg(os.getpgid(other), signal.SIGKILL)


def is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
