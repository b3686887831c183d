"""Follows a trigger's log for `--wait`, and exits with its outcome."""

import time
from collections import Counter
from typing import TYPE_CHECKING

import typer

from tidegate.basics.statuses import Status
from tidegate.replies import ApiError, TriggerDetail
from tidegate_cli import show

if TYPE_CHECKING:
    from tidegate.client import Client

_EXIT_CODES = {Status.SUCCESS: 0, Status.WARNING: 0, Status.ERROR: 1}
_OTHER_OUTCOME = 3
_LOG_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60


def exit_with(status: Status) -> typer.Exit:
    return typer.Exit(_EXIT_CODES.get(status, _OTHER_OUTCOME))


def until_done(client: "Client", trigger_id: str, *, json: bool) -> None:
    trigger = _follow(client, trigger_id, quiet=json)
    show.as_json(trigger) if json else show.state(trigger)
    has_failed = trigger.last_error and not trigger.status.final
    raise exit_with(Status.ERROR if has_failed else trigger.status)


def _poll(client: "Client", trigger_id: str) -> TriggerDetail:
    """Keeps asking for a while if the gateway or the broker is restarting."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            return client.trigger(trigger_id, wait=_LOG_POLL_SECONDS)
        except ApiError as error:
            if not error.is_temporary or time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def _follow(client: "Client", trigger_id: str, *, quiet: bool) -> TriggerDetail:
    shown: Counter[str] = Counter()
    told = None
    while True:
        trigger = _poll(client, trigger_id)
        seen: Counter[str] = Counter()
        for line in () if quiet else trigger.log:
            seen[key := repr(line)] += 1
            # A cycle's opening line exists only once it has ended, so it is left out as too late.
            if seen[key] > shown[key] and show.is_news(line):
                show.log([line])
        shown |= seen
        for run in trigger.runs:
            if run.pause and run.pause != told:
                told = run.pause
                note = f"It waits for {show.awaited(run)}. It goes on even if you press Ctrl-C."
                (show.complain if quiet else show.say)(note)
        # A delivery that needs a person, or has no flow, would be waited for in vain.
        is_stuck = trigger.kind == "webhook" and (trigger.at_rest or not trigger.runs)
        if trigger.status.final or is_stuck:
            return trigger
