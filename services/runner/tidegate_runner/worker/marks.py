"""Notices what steps do to their process, so that no other flow has to run in it."""

import asyncio
import builtins
import contextlib
import decimal
import json
import locale
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import threading
import time
import warnings
from collections.abc import Iterator

import psutil

from tidegate.basics import processes
from tidegate.steps import python_step
from tidegate_runner.protocol import INTERRUPT, Marked

_SIGNALS = (INTERRUPT, signal.SIGALRM, signal.SIGCHLD, signal.SIGPIPE, signal.SIGTERM)
# These threads are Tidegate's and asyncio's own, and do nothing between cycles.
_OWN_THREADS = ("tidegate-", "asyncio", "waitpid-")
# `signal.getsignal` looks each answer up in an enum, which takes most of an inspection's time.
_handler_of = vars(signal)["_signal"].getsignal


class Marks:
    def __init__(self, memory_limit: int) -> None:
        self.spent = False
        self._by: frozenset[str] = frozenset()
        self._told = Marked(self._by, False)
        self._seen = _settings()
        self._children = _ended_children()
        self._process = psutil.Process()
        self._size = self._process.memory_info().rss
        self._limit = self._size + memory_limit
        self._peak = 0
        self._flows: set[str] = set()

    @contextlib.contextmanager
    def importing(self, flow_id: str, module: str) -> Iterator[None]:
        """What a module does as it is imported, all flows that use that module expect."""
        self._compare(flow_id)
        try:
            yield
        finally:
            self._compare(module)

    def inspect(self, flow_id: str) -> None:
        """Call it when no cycle is in progress, so that all that is found has been left behind."""
        self._compare(flow_id)
        before, self._children = self._children, _ended_children()
        if before != self._children or _has_children():
            # A process in the background ends with its worker, and that must not be left to chance.
            self.spent |= self._has_left_a_process()

    def _has_left_a_process(self) -> bool:
        try:
            children = (child.pid for child in self._process.children())
            return any(map(processes.is_running, {*children, *processes.in_session(os.getpid())}))
        except OSError:
            # Steps have used up the open files, so a new worker is the better one anyway.
            return True

    def weigh(self, flow_id: str) -> None:
        """What a flow loads in its first cycle is no growth, or each new worker would be spent."""
        is_first = flow_id not in self._flows
        self._flows.add(flow_id)
        # The peak is far cheaper to get than the size, which need not be known while that stands.
        if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) > self._peak:
            # While steps hold all the files that may be open, this is left to a later cycle.
            with contextlib.suppress(OSError):
                before, self._size = self._size, self._process.memory_info().rss
                self._peak = peak
                self._limit += max(self._size - before, 0) if is_first else 0
                self.spent |= self._size > self._limit

    def news(self) -> list[Marked]:
        if self._by is self._told.by and self.spent == self._told.spent:
            return []
        self._told = Marked(self._by, self.spent)
        return [self._told]

    def _compare(self, owner: str) -> None:
        before, self._seen = self._seen, _settings()
        if before != self._seen:
            self._by |= {owner}


def _settings() -> tuple[object, ...]:
    """Returns the settings of the whole process that can change another flow's result or log."""
    root, numbers = logging.root, decimal.getcontext()
    os.umask(umask := os.umask(0o077))
    loggers = root.manager.loggerDict.items()
    loop = python_step.loop_if_any()
    return (
        (sys.stdin, sys.stdout, sys.stderr, getattr(sys.stdout, "encoding", None), _inode(1)),
        (*root.handlers, *root.filters, root.level, root.manager.disable),
        [name for name, logger in list(loggers) if _is_muted(logger)],
        (numbers.prec, numbers.rounding, numbers.Emin, numbers.Emax, numbers.traps.copy()),
        (decimal.DefaultContext.prec, decimal.DefaultContext.rounding),
        # The public copy would decode every entry, which takes longer than a short cycle.
        (vars(os.environ)["_data"].copy(), umask, locale.setlocale(locale.LC_ALL), time.tzname),
        (*map(_handler_of, _SIGNALS), signal.getitimer(signal.ITIMER_REAL)[0] > 0),
        [thread for thread in threading.enumerate() if not thread.name.startswith(_OWN_THREADS)],
        asyncio.all_tasks(loop) if loop else set(),
        (*sys.path, sys.getrecursionlimit(), socket.getdefaulttimeout()),
        [rule for rule in warnings.filters if rule[0] == "error"],
        (builtins.print, builtins.open, json.dumps, json.loads, socket.socket, time.sleep),
        vars(ssl)["_create_default_https_context"],
    )


def _is_muted(logger: logging.Logger | logging.PlaceHolder) -> bool:
    if not isinstance(logger, logging.Logger):
        return False
    return logger.disabled or not logger.propagate or logger.level > logging.INFO


def _inode(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None


def _ended_children() -> int:
    """Returns a number that grows with each child process that has ended."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
