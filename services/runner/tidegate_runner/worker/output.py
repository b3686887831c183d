"""Collects what steps write, by whatever means, as lines of the right cycle's log."""

import io
import os
import select
import sys
import threading
import time
from contextvars import ContextVar
from typing import Any

from tidegate.basics import wall_clock
from tidegate.basics.units import MIB
from tidegate.model.events import Level
from tidegate.steps import learned_secrets, root_logger
from tidegate_runner.protocol import MAX_LINE, Printed, clean
from tidegate_runner.worker.channel import Channel
from tidegate_runner.worker.interruption import shielded

MAX_LINES = 10_000
MAX_CHARACTERS = 2 * MIB
# Output without a cycle gets a cycle's allowance in each period of this length.
_UNTIED_SECONDS = 60

# The tasks that a step starts inherit this, and so does the thread of its sync steps.
cycle_log: ContextVar["CycleLog | None"] = ContextVar("cycle_log", default=None)


class CycleLog:
    def __init__(self, output: "Output", strand: int, flow_id: str) -> None:
        self.strand = strand
        self.flow_id = flow_id
        self.step: int | None = None
        self.is_open = True
        # In a shared worker, this has the tasks, threads and processes that the cycle started.
        self.offspring: list[object] = []
        self._output = output
        self._partial = b""
        self._skipping = False
        self._lines = self._characters = 0

    def write(self, level: Level, text: str) -> None:
        self._output.write(level, text, self)

    def flush(self) -> None:
        self._output.flush(self)

    def split(self, data: bytes) -> None:
        if self._lines > MAX_LINES:
            return
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            if not self._skipping:
                self.send("INFO", line.decode(errors="replace").removesuffix("\r"))
            self._skipping = False
        if len(self._partial) > 4 * MAX_LINE:
            if not self._skipping:
                self.send("INFO", self._partial.decode(errors="replace"))
            self._partial, self._skipping = b"", True

    def end_line(self) -> None:
        if self._partial:
            self.split(b"\n")
        self._skipping = False

    def send(self, level: Level, text: str) -> None:
        if self._lines > MAX_LINES:
            return
        text = learned_secrets.mask(text)
        self._lines += 1
        self._characters += min(len(text), MAX_LINE)
        if self._lines > MAX_LINES or self._characters > MAX_CHARACTERS:
            self._lines, self._partial = MAX_LINES + 1, b""
            level, text = "WARNING", "The rest of this cycle's output is left out: it is too long."
        cut, text = len(text) > MAX_LINE, clean(text[:MAX_LINE])
        printed = Printed(self.strand, wall_clock.now(), level, text, self.step, cut)
        self._output.channel.send(printed)


class Output:
    def __init__(self, channel: Channel, pipe: int) -> None:
        """`pipe` is the reading end of descriptors 1 and 2, which child processes inherit."""
        self.channel = channel
        self.is_shared = False
        self._pipe = pipe
        self._poll = select.poll()
        self._poll.register(pipe, select.POLLIN)
        self._lock = threading.RLock()
        # In a worker that is not shared, this is the one cycle in progress.
        self._only: CycleLog | None = None
        self._untied, self._untied_since = CycleLog(self, 0, ""), 0.0

    def install(self) -> None:
        os.set_inheritable(self._pipe, False)
        os.set_blocking(self._pipe, False)
        sys.stdout, sys.stderr = _Direct(self, 1).as_text(), _Direct(self, 2).as_text()
        root_logger.install(lambda level, text: self.write(level, text))
        threading.Thread(target=self._drain_forever, name="tidegate-output", daemon=True).start()
        os.register_at_fork(after_in_child=self._redirect_forked_child)

    def begin_cycle(self, strand: int, flow_id: str) -> CycleLog:
        log = CycleLog(self, strand, flow_id)
        cycle_log.set(log)
        self._only = None if self.is_shared else log
        return log

    def end_cycle(self, log: CycleLog) -> None:
        with self._lock:
            log.end_line()
            log.is_open, self._only = False, None

    def write(self, level: Level, text: str, log: CycleLog | None = None) -> None:
        with shielded, self._lock:
            self._drain()
            log = self._open(log or cycle_log.get())
            log.end_line()
            log.send(level, text)

    def feed(self, data: bytes) -> None:
        with shielded, self._lock:
            self._drain()
            self._open(cycle_log.get()).split(data)

    def flush(self, log: CycleLog) -> None:
        """Sends what the step has written so far, even without a final newline."""
        for stream in (sys.stdout, sys.stderr):
            # A step may have put its own wrapper there, whose buffer would mix up cycles.
            if type(stream) is io.TextIOWrapper and not (stream.write_through or stream.closed):
                stream.reconfigure(write_through=True)
        with self._lock:
            self._drain()
            log.end_line()

    def _open(self, log: CycleLog | None) -> CycleLog:
        """Returns where output goes that comes from this cycle, or from none that is known."""
        if log and log.is_open:
            return log
        if self._only and (log is None or log.flow_id == self._only.flow_id):
            return self._only
        if time.monotonic() - self._untied_since > _UNTIED_SECONDS:
            self._untied.end_line()
            self._untied, self._untied_since = CycleLog(self, 0, ""), time.monotonic()
        return self._untied

    def _drain_forever(self) -> None:
        while select.select([self._pipe], [], []):
            with self._lock:
                self._drain(shared_too=True)

    def _drain(self, *, shared_too: bool = False) -> None:
        # A single read empties the pipe. A loop would let an endless writer hold the lock for ever.
        if (shared_too or not self.is_shared) and self._poll.poll(0):
            self._open(None).split(os.read(self._pipe, MIB))

    def _redirect_forked_child(self) -> None:
        # A forked child's messages would get mixed into the worker's, so it writes to the pipe.
        def to_pipe(data: bytes) -> None:
            os.write(1, data)

        def line_to_pipe(level: Level, text: str, log: CycleLog | None = None) -> None:
            to_pipe(f"{clean(text)}\n".encode())

        vars(self).update(feed=to_pipe, write=line_to_pipe)


class _Direct(io.RawIOBase):
    """Bypasses the pipe, so that the last line before a crash is already with the runner."""

    def __init__(self, output: Output, descriptor: int) -> None:
        self._output = output
        self._descriptor = descriptor
        self.name = f"<{descriptor}>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Stays open. Each wrapper that a step puts around it closes it when it is collected."""

    def write(self, data: Any) -> int:
        self._output.feed(bytes(data))
        return len(data)

    def as_text(self) -> "io.TextIOWrapper[Any]":
        return io.TextIOWrapper(self, "utf-8", "backslashreplace", write_through=True)
