"""Keeps two `up`s out of one data folder."""

import fcntl
import os
import time
from pathlib import Path

import psutil

from tidegate.basics.errors import CannotStart

# After a kill, the processes of the last `up` take a moment to go.
_WAIT_SECONDS = 5.0


def acquire(data: Path) -> int:
    """The broker inherits the lock, so it is held for as long as anything writes to the log."""
    lock = os.open(data / "lock", os.O_CREAT | os.O_RDWR, 0o600)
    deadline = time.monotonic() + _WAIT_SECONDS
    while not _try_lock(lock, fcntl.LOCK_EX):
        holder = os.pread(lock, 20, 0).decode()
        if holder.isdigit() and _alive(int(holder)):
            raise CannotStart(
                f"the data folder {data} is in use by another `tidegate up` (process {holder})"
            )
        if time.monotonic() > deadline:
            raise CannotStart(
                f"the data folder {data} is in use by a nats-server that an earlier `tidegate up` "
                "left running; stop that process"
            )
        time.sleep(0.05)
    os.ftruncate(lock, 0)
    try:
        os.pwrite(lock, str(os.getpid()).encode(), 0)
    except OSError as error:
        raise CannotStart(f"cannot write to the data folder {data}: {error.strerror}") from None
    return lock


def is_held(data: Path) -> bool:
    try:
        with (data / "lock").open() as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _try_lock(lock: int, kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
