"""Shows on standard error how far a long command has got."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tidegate.basics.units import MIB

Advance = Callable[[int], None]
_LINE_SECONDS = 5.0


@contextlib.contextmanager
def shown(what: str, total: int | None = None, every: float = _LINE_SECONDS) -> Iterator[Advance]:
    """Gives a function that takes how much more is done. Without a total, that is in bytes."""
    with _bar(what, total) if sys.stderr.isatty() else _lines(what, total, every) as advance:
        yield advance


@contextlib.contextmanager
def _bar(what: str, total: int | None) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = (what, BarColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total)

        def advance(amount: int) -> None:
            done = int(progress.tasks[0].completed) + amount
            progress.update(task, completed=done, description=_amount(done, total))

        yield advance


def _amount(done: int, total: int | None) -> str:
    if total:
        return f"{min(done / total, 1):.0%} "
    return f"{done / MIB:,.1f} MiB " if done else ""


@contextlib.contextmanager
def _lines(what: str, total: int | None, every: float) -> Iterator[Advance]:
    """A log gets a line now and then, and none from a command that ends soon."""
    began, done, ended = time.monotonic(), 0, threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def report() -> None:
        while not ended.wait(every):
            seconds = time.monotonic() - began
            print(f"{what}: {_amount(done, total)}after {seconds:.0f} s", file=sys.stderr)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
