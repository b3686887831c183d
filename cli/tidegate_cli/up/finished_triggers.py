"""Prints each trigger whose cycle has ended, with that cycle's log, for `up --watch`."""

import contextlib

from tidegate.client import ApiError, AsyncClient
from tidegate.model import subjects
from tidegate.model.events import Outcome, RunFinished
from tidegate.store import streams
from tidegate.store.log import Log
from tidegate_cli import show


async def print_each(log: Log, after: int, client: AsyncClient) -> None:
    async for entries, _ in log.follow(streams.RUNS, after, 100, subjects.ALL_LANES):
        for entry in entries:
            if isinstance(run := entry.decode(), RunFinished):
                for outcome in run.triggers:
                    with contextlib.suppress(ApiError):
                        await _print(client, run.flow, outcome)


async def _print(client: AsyncClient, flow: str, outcome: Outcome) -> None:
    # The short wait makes the gateway catch up with the log before it answers.
    trigger = await client.trigger(outcome.id, wait=0.01)
    own = next((run for run in trigger.runs if run.flow == flow), None)
    failed = "failed" if outcome.error and not outcome.status.final else outcome.status
    show.say(f"{flow} {outcome.id} {failed}{f': {outcome.reason}' if outcome.reason else ''}")
    if outcome.is_cycle:
        lines = [
            line
            for line in trigger.log
            if line.flow in (None, flow) and outcome.started_at <= line.time <= outcome.finished_at
        ]
        show.log(list(filter(show.is_news, lines)), indent="  ")
    if own and own.waiting_for and not outcome.status.final:
        show.say(f"  It waits for {show.awaited(own)}")
    if own and own.result is not None and outcome.status.final:
        show.say(f"  Result: {show.one_line(own.result)}")
