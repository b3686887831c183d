"""Sends and receives a worker's messages over its pipes to the runner."""

import os
import select
import threading

import msgspec

from tidegate_runner.protocol import Frames, ToRunner, ToWorker, frame


class Channel:
    def __init__(self) -> None:
        # The pipes move off descriptors 0 and 1, which steps and their child processes use.
        self._in, self._out = os.dup(0), os.dup(1)
        os.set_blocking(self._in, True)
        os.set_blocking(self._out, True)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._frames: Frames[ToWorker] = Frames(msgspec.msgpack.Decoder(ToWorker))
        self._poll = select.poll()
        self._poll.register(self._in, select.POLLIN)
        self._worker = os.getpid()
        self._sending = threading.RLock()

    def fileno(self) -> int:
        return self._in

    def send(self, *messages: ToRunner) -> None:
        if os.getpid() != self._worker:
            # A step's forked child must never speak for the worker.
            os._exit(1)
        data = bytearray().join(map(frame, messages))
        with self._sending:
            while data:
                del data[: os.write(self._out, data)]

    def receive(self, *, block: bool) -> list[ToWorker]:
        if not block and not self._poll.poll(0):
            return []
        if data := os.read(self._in, 256 * 1024):
            return self._frames.feed(data)
        os._exit(0)
