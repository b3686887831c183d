"""Starts a service that breaks a promise on purpose, to show that the checker notices.

`python breaks.py NAME serve ...` patches one method, then runs the `tidegate` command.
"""

import asyncio
import itertools
import pkgutil
import runpy
import sys
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace


class Break(NamedTuple):
    service: str
    owner: str
    method: str
    wrap: Callable


def _store_most(store):
    count = itertools.count(1)

    async def patched(intake, queue, event, *arguments, **options):
        # The trial would wait for a long time for the cart of a lost payment.
        if event.webhook == "payments" or next(count) % 50:
            await store(intake, queue, event, *arguments, **options)

    return patched


def _store_some_late(store):
    """The sender has its answer at once, so the next trigger of that key gets ahead."""
    count, late = itertools.count(1), set()

    async def store_late(*arguments, **options):
        await asyncio.sleep(1)
        await store(*arguments, **options)

    async def patched(*arguments, **options):
        if next(count) % 20:
            await store(*arguments, **options)
        else:
            late.add(asyncio.create_task(store_late(*arguments, **options)))

    return patched


def _twice(store):
    async def patched(*arguments):
        await store(*arguments)
        await store(*arguments)

    return patched


def _mask_nothing(_mask):
    return lambda _self, text: text


def _load_nothing(_load):
    async def patched(*_):
        return {}

    return patched


def _do_nothing(_method):
    return lambda *_: None


def _find_nothing(_get):
    return lambda *_: b""


def _wake_twice(settle):
    async def patched(log, pauses, guard, ending):
        await settle(log, pauses, guard, ending)
        for queue, woken in filter(None, ending.values()):
            await log.append(queue, woken)

    return patched


def _without_delivery(woken):
    return lambda wakes, pause: woken(wakes, pause._replace(delivery=None))


def _some_from_the_start(woken):
    count = itertools.count(1)

    async def patched(*arguments):
        if (found := await woken(*arguments)) and next(count) % 20 == 0:
            return replace(found[0], past=replace(found[0].past, journal={}, pause="")), found[1]
        return found

    return patched


def _drop_some_ticks(store):
    async def patched(ticks, catalog, flow, last, tick):
        if tick.due_at.second % 3:
            await store(ticks, catalog, flow, last, tick)
        last.cursor = tick.due_at

    return patched


def _record_late(append):
    """Cycles go on starting while each append takes long."""
    pkgutil.resolve_name("tidegate_runner.engine.recorder:Recorder").is_behind = lambda *_: False

    async def patched(*arguments):
        await asyncio.sleep(0.4)
        await append(*arguments)

    return patched


def _remember_otherwise(show):
    """Stands for a status that lives only in one gateway's memory."""
    count = itertools.count(1)

    def patched(access, trigger):
        return show(access, trigger if next(count) % 97 else replace(trigger, status="WARNING"))

    return patched


_JOURNALS, _WAKES = "tidegate_runner.lanes.journals:Journals", "tidegate_scheduler.wakes:Wakes"
_INTAKE = "tidegate_gateway.ingress.intake:Intake"
ALL = {
    "lose": Break("gateway", _INTAKE, "store", _store_most),
    "reorder": Break("gateway", _INTAKE, "store", _store_some_late),
    "record-late": Break(
        "runner", "tidegate_runner.lanes.lane_loop:LaneLoop", "_append", _record_late
    ),
    "forget-on-retry": Break("runner", _JOURNALS, "load", _load_nothing),
    "forget-on-crash": Break("runner", _JOURNALS, "add", _do_nothing),
    "wake-twice": Break("scheduler", "tidegate.store.pauses", "settle", _wake_twice),
    "drop-delivery": Break("scheduler", _WAKES, "_woken", _without_delivery),
    "start-over": Break("scheduler", _WAKES, "_woken", _some_from_the_start),
    "fire-twice": Break("scheduler", "tidegate_scheduler.ticks:Ticks", "_store", _twice),
    "skip-ticks": Break("scheduler", "tidegate_scheduler.ticks:Ticks", "_store", _drop_some_ticks),
    "never-take-over": Break("runner", "tidegate_runner.presence:Silence", "is_gone", _do_nothing),
    "drift": Break(
        "gateway", "tidegate_gateway.access.roles:Access", "trigger", _remember_otherwise
    ),
    "leak": Break("runner", "tidegate.project.secrets:Mask", "__call__", _mask_nothing),
    "emit-twice": Break("queue", "tidegate_queue.relay:Relay", "_store", _twice),
    "forget-state": Break("runner", "tidegate.store.states:States", "get", _find_nothing),
}


def command(name):
    """Stands in for `tidegate`."""
    return [sys.executable, "-P", __file__, name]


if __name__ == "__main__":
    chosen = ALL[sys.argv.pop(1)]
    if sys.argv[1:3] == ["serve", chosen.service]:
        owner = pkgutil.resolve_name(chosen.owner)
        setattr(owner, chosen.method, chosen.wrap(getattr(owner, chosen.method)))
    runpy.run_module("tidegate_cli", run_name="__main__")
