"""Runs sync steps and callbacks in threads, where their cycles share a worker."""

import asyncio
import contextlib
import contextvars
import ctypes
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import ClassVar, NamedTuple

from tidegate.steps import python_step
from tidegate_runner.worker import django_connections
from tidegate_runner.worker.interruption import Interrupted
from tidegate_runner.worker.output import CycleLog

_IDLE_SECONDS = 60


class Made(NamedTuple):
    """Carries an error as a value, since neither a future nor a coroutine can raise every kind."""

    result: object = None
    error: BaseException | None = None


class CycleThread:
    """Serves one strand at a time, so that a cycle's transactions and thread-locals stay put."""

    _idle: ClassVar[list["CycleThread"]] = []

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._inside = self._interrupted = False
        self._cycle: CycleLog | None = None
        self._context = contextvars.Context()
        self._thread = threading.Thread(target=self._serve, name="tidegate-step", daemon=True)
        self._thread.start()

    @classmethod
    def lease(cls) -> "CycleThread":
        # The thread that was used last is taken first, so that spare ones can end.
        with contextlib.suppress(IndexError):
            return cls._idle.pop()
        return cls()

    def release(self) -> None:
        if django_connections.in_use():
            self._calls.put(django_connections.close_old)
        self._cycle = None
        self._idle.append(self)

    def make(
        self, function: Callable[[], object], cycle: CycleLog | None
    ) -> "asyncio.Future[Made]":
        loop = asyncio.get_running_loop()
        future, self._interrupted = loop.create_future(), False
        if cycle is not self._cycle:
            self._cycle, self._context = cycle, contextvars.copy_context()
            if django_connections.in_use():
                self._calls.put(django_connections.close_old)

        def run(context: contextvars.Context) -> None:
            loop.call_soon_threadsafe(_resolve, future, context.run(self._guarded, function))

        self._calls.put(partial(run, self._context))
        return future

    def _guarded(self, function: Callable[[], object]) -> Made:
        try:
            try:
                with self._lock:
                    self._inside = True
                    if self._interrupted:
                        raise Interrupted
                return Made(python_step.call(function))
            finally:
                self._leave()
        except BaseException as error:
            # The interruption can arrive within the first `_leave`.
            self._leave()
            return Made(error=error)

    def _leave(self) -> None:
        with self._lock:
            self._inside = False
            if self._interrupted:
                self._raise_within(None)

    def interrupt(self) -> None:
        """Takes effect at the step's next line of Python. Nothing can break into a blocked call."""
        with self._lock:
            if self._inside and not self._interrupted:
                self._raise_within(ctypes.py_object(Interrupted))
            self._interrupted = True

    def _raise_within(self, error: object) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident or 0), error)

    def _serve(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with contextlib.suppress(ValueError):
                    return self._idle.remove(self)


def _resolve(future: "asyncio.Future[Made]", made: Made) -> None:
    if not future.done():
        future.set_result(made)
