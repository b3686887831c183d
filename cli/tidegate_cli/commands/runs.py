"""The `run` command, which starts a flow by hand and can follow its log."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tidegate.basics.statuses import Status
from tidegate.replies import ApiError, Started, TriggerDetail
from tidegate_cli.commands import connect, options, show

if TYPE_CHECKING:
    from tidegate.client import Client

commands = typer.Typer()

_EXIT_CODES = {Status.SUCCESS: 0, Status.WARNING: 0, Status.ERROR: 1}
_OTHER_OUTCOME = 3
_LOG_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60
IdempotencyKey = Annotated[
    str | None, typer.Option(metavar="KEY", help="A repeat with the same key starts nothing new.")
]


def _assignments(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise typer.BadParameter("must be NAME=VALUE", param_hint=flag)
    return {name: value for name, _, value in pairs}


@commands.command()
def run(
    flow: options.FlowName,
    values: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Override a variable once."),
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="NAME=PATH", help="Upload into a file variable."),
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Use this as prop_actualruntime.")
    ] = None,
    set_last_runtime: Annotated[
        bool, typer.Option("--set-last-runtime", help="On success, store it as the last run time.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Show the log and the result, and exit with the outcome.")
    ] = False,
    idempotency_key: IdempotencyKey = None,
    json: options.Json = False,
) -> None:
    """Start a flow by hand, even an inactive one."""
    variables: dict[str, str | Path] = {**_assignments("--set", values)}
    for name, path in _assignments("--file", files).items():
        variables[name] = Path(path).expanduser()
    client = connect.client()
    try:
        trigger_id = client.start(
            flow,
            variables,
            at=at,
            set_last_runtime=set_last_runtime,
            idempotency_key=idempotency_key,
        )
    except OSError as error:
        message = f"{error.filename}: {error.strerror}"
        raise typer.BadParameter(message, param_hint="--file") from None
    if not json:
        # A repeated key gives the earlier trigger, which may have run long ago.
        status = client.trigger(trigger_id).status if idempotency_key else Status.QUEUED
        show.say(f"Trigger {trigger_id} is {status}")
    if not wait:
        return show.as_json(Started(trigger_id)) if json else None
    trigger = _follow(client, trigger_id, quiet=json)
    show.as_json(trigger) if json else show.state(trigger)
    raise typer.Exit(_EXIT_CODES.get(trigger.status, _OTHER_OUTCOME))


def _poll(client: "Client", trigger_id: str) -> TriggerDetail:
    """Keeps asking for a while if the gateway or the broker is restarting."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            return client.trigger(trigger_id, wait=_LOG_POLL_SECONDS)
        except ApiError as error:
            if error.status not in (0, 503) or time.monotonic() > deadline:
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
            if seen[key] > shown[key] and (line.step or line.level != "INFO"):
                show.log([line])
        shown |= seen
        for run in trigger.runs:
            if run.pause and run.pause != told:
                told = run.pause
                note = f"It waits for {show.awaited(run)}. It goes on even if you press Ctrl-C."
                (show.complain if quiet else show.say)(note)
        if trigger.status.final:
            return trigger
