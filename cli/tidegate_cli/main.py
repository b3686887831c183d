"""Puts the commands together, and turns expected failures into one clear message."""

import io
import sys
from typing import Annotated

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
# Its rich help prints `<bool>` after each flag, as if that took a value.
app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Senders' text may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tidegate")
    except (Invalid, NeedsConsent, CannotStart, NotFound, ApiError, OSError) as error:
        messages = list(map(str, error.faults if isinstance(error, Invalid) else [error]))
        if "--json" in sys.argv:
            show.as_json({"ok": False, "errors": messages})
        for message in messages:
            show.complain(f"Error: {message}")
        sys.exit(1)
