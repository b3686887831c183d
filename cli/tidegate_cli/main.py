"""Puts the commands together, and turns expected failures into one clear message."""

import sys
from typing import Annotated, Any

import typer

from tidegate.basics.errors import CannotStart, Invalid
from tidegate.model.changes import NeedsConsent
from tidegate.replies import ApiError
from tidegate_cli import show
from tidegate_cli.commands import (
    backups,
    project,
    queues,
    runs,
    schedules,
    sending,
    servers,
    status,
    trying,
    watch,
)
from tidegate_cli.up.discovery import NotFound

# Typer's own tracebacks are off, because they can show a secret in a local variable.
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for module in (servers, project, sending, trying, runs, status, queues, schedules, watch, backups):
    app.add_typer(module.commands)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show.say(f"tidegate {version('tidegate')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Starts flows from webhooks, in order, and never loses one that it accepted."""


def _command() -> Any:
    root: Any = typer.main.get_command(app)
    commands = [root]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        for parameter in command.params:
            # Typer would print `<bool>` after a flag, as if it took a value.
            if getattr(parameter, "is_flag", False):
                parameter.display_type_rich = lambda ctx: None
    return root


def main() -> None:
    try:
        _command()(prog_name="tidegate")
    except (Invalid, NeedsConsent, CannotStart, NotFound, ApiError, OSError) as error:
        messages = list(map(str, error.faults if isinstance(error, Invalid) else [error]))
        if "--json" in sys.argv:
            show.as_json({"ok": False, "errors": messages})
        for message in messages:
            show.complain(f"Error: {message}")
        sys.exit(1)
