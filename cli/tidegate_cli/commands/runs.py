"""The `run` command, which starts a flow by hand and can follow its log."""

from pathlib import Path
from typing import Annotated

import typer

from tidegate.basics.statuses import Status
from tidegate.replies import Started
from tidegate_cli import show
from tidegate_cli.commands import connect, following, options

commands = typer.Typer()

IdempotencyKey = Annotated[
    str | None, typer.Option(metavar="KEY", help="A repeat with the same key starts nothing new.")
]


@commands.command()
def run(
    flow: options.FlowName,
    values: options.Overrides = None,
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
    wait: options.Wait = False,
    idempotency_key: IdempotencyKey = None,
    json: options.Json = False,
) -> None:
    """Start a flow by hand, even an inactive one."""
    variables: dict[str, str | Path] = dict(options.pairs("--set", values))
    for name, path in options.pairs("--file", files):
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
    return following.until_done(client, trigger_id, json=json)
