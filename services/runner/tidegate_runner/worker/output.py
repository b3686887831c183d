"""Collects what steps write, by whatever means, as lines of the run's log."""

import io
import logging
import os
import select
import sys
import threading
from datetime import UTC, datetime
from typing import Any

from tidegate.basics.units import MIB
from tidegate.model.events import Level
from tidegate.steps import learned_secrets
from tidegate_runner.protocol import MAX_LINE, Printed, clean
from tidegate_runner.worker.channel import Channel
from tidegate_runner.worker.interruption import shielded

MAX_LINES = 10_000
MAX_CHARACTERS = 2 * MIB


class Output:
    def __init__(self, channel: Channel, pipe: int) -> None:
        """`pipe` is the reading end of descriptors 1 and 2, which child processes inherit."""
        self.step: int | None = None
        self._channel = channel
        self._pipe = pipe
        self._poll = select.poll()
        self._poll.register(pipe, select.POLLIN)
        self._lock = threading.RLock()
        self._partial = b""
        self._skipping = False
        self._lines = self._characters = 0
        self._open = False

    def install(self) -> None:
        os.set_inheritable(self._pipe, False)
        os.set_blocking(self._pipe, False)
        sys.stdout, sys.stderr = _Direct(self, 1).as_text(), _Direct(self, 2).as_text()
        logging.basicConfig(level=logging.INFO, handlers=[_Handler(self)], format="%(message)s")
        # At INFO, httpx logs each URL that a Python step requests, with any key in its query.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        threading.Thread(target=self._drain_forever, daemon=True).start()
        os.register_at_fork(after_in_child=self._redirect_forked_child)

    def begin_cycle(self) -> None:
        self._lines = self._characters = 0
        self._open = True

    def end_cycle(self) -> None:
        with self._lock:
            self.flush()
            self._open, self.step = False, None

    def write(self, level: Level, text: str) -> None:
        with shielded, self._lock:
            self.flush()
            self._send(level, text)

    def feed(self, data: bytes) -> None:
        with shielded, self._lock:
            self._drain()
            self._split(data)

    def flush(self) -> None:
        """Sends what the step has written so far, even without a final newline."""
        with self._lock:
            self._drain()
            if self._partial:
                self._split(b"\n")
            self._skipping = False

    def _drain_forever(self) -> None:
        while select.select([self._pipe], [], []):
            with self._lock:
                self._drain()

    def _drain(self) -> None:
        # A single read empties the pipe. A loop would let an endless writer hold the lock for ever.
        if self._poll.poll(0):
            self._split(os.read(self._pipe, MIB))

    def _split(self, data: bytes) -> None:
        if self._lines > MAX_LINES:
            return
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            if not self._skipping:
                self._send("INFO", line.decode(errors="replace").removesuffix("\r"))
            self._skipping = False
        if len(self._partial) > 4 * MAX_LINE:
            if not self._skipping:
                self._send("INFO", self._partial.decode(errors="replace"))
            self._partial, self._skipping = b"", True

    def _send(self, level: Level, text: str) -> None:
        if not self._open or self._lines > MAX_LINES:
            return
        text = learned_secrets.mask(text)
        self._lines += 1
        self._characters += min(len(text), MAX_LINE)
        if self._lines > MAX_LINES or self._characters > MAX_CHARACTERS:
            self._lines, self._partial = MAX_LINES + 1, b""
            level, text = "WARNING", "The rest of this cycle's output is left out: it is too long."
        cut, text = len(text) > MAX_LINE, clean(text[:MAX_LINE])
        self._channel.send(Printed(datetime.now(UTC), level, text, self.step, cut))

    def _redirect_forked_child(self) -> None:
        # A forked child's messages would get mixed into the worker's, so it writes to the pipe.
        def to_pipe(data: bytes) -> None:
            os.write(1, data)

        def line_to_pipe(level: Level, text: str) -> None:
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

    def write(self, data: Any) -> int:
        self._output.feed(bytes(data))
        return len(data)

    def as_text(self) -> "io.TextIOWrapper[Any]":
        return io.TextIOWrapper(self, "utf-8", "backslashreplace", write_through=True)


class _Handler(logging.Handler):
    def __init__(self, output: Output) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        level: Level = "INFO"
        if record.levelno >= logging.WARNING:
            level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        try:
            self._output.write(level, self.format(record))
        except Exception:
            self.handleError(record)
