"""A small process that kills its parent's children when the parent dies or misses its deadline.

It is a process of its own because neither a killed or frozen parent nor a child stuck in C code
can do that.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence


class Warden:
    """Starts and instructs the warden. Each ward (a watched child) must lead its process group."""

    def __init__(self, locks: Sequence[int] = ()) -> None:
        # The warden holds the locks too, so a free lock means that the wards are dead.
        self._locks = locks
        self._wards: set[int] = set()
        self._deadline = float("inf")
        self._process = self._start()

    def watch(self, pid: int) -> None:
        self._wards.add(pid)
        self.brief()

    def release(self, pid: int) -> None:
        self._wards.discard(pid)
        self.brief()

    def extend(self, deadline: float) -> None:
        """Sets the time on the monotonic clock at which the warden kills the wards."""
        self._deadline = deadline
        self.brief()

    def brief(self) -> None:
        """Sends the deadline and the wards to the warden, after replacing it if it has died."""
        if self._process.poll() is not None:
            self._process = self._start()
        assert self._process.stdin
        line = f"{self._deadline} {' '.join(map(str, self._wards))}\n"
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode())

    def close(self) -> None:
        self._process.communicate()

    def _start(self) -> "subprocess.Popen[bytes]":
        # The warden runs as a file, so that it does not pay for importing the package.
        return subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            pass_fds=self._locks,
        )


def _kill(pid: int) -> None:
    try:
        # The import is late, so that a warden is small for as long as all goes well.
        from tidegate.basics.processes import kill_tree

        kill_tree(pid)
    except BaseException:
        # The package may have been removed or replaced since the start.
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def _keep_watch() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    deadline, wards, unread = float("inf"), list[bytes](), b""
    while True:
        left = min(max(deadline - time.monotonic(), 0), 3600) if wards else None
        briefed = select.select([0], [], [], left)[0]
        news = os.read(0, 65536) if briefed else b""
        *lines, unread = (unread + news).split(b"\n")
        if lines:
            first, *wards = lines[-1].split()
            deadline = float(first)
        if not news and (briefed or time.monotonic() >= deadline):
            for pid in wards:
                _kill(int(pid))
            wards = []
            if briefed:
                return


if __name__ == "__main__":
    _keep_watch()
