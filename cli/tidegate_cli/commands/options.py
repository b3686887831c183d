"""Defines the arguments and flags that commands share, and turns them into settings."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tidegate.basics import units
from tidegate.basics.errors import Invalid
from tidegate.basics.statuses import Status
from tidegate.project import project_file
from tidegate.service.settings import Settings
from tidegate_cli.up import discovery


def flag(name: str, text: str, **more: Any) -> Any:
    variable = f"TIDEGATE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=text, **more)


def names_of(table: str) -> Callable[[str], list[str]]:
    """Lets the shell complete the names in this table of the project around the current folder."""

    def complete(incomplete: str) -> list[str]:
        with contextlib.suppress(Invalid):
            names = getattr(project_file.load(discovery.project_around() or Path()), table)
            return [name for name in names if name.startswith(incomplete)]
        return []

    return complete


def _size(text: str) -> int:
    try:
        size = units.size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if size < units.MIB:
        raise typer.BadParameter("must be at least 1MiB")
    return size


def _seconds(given: str | float) -> float:
    try:
        # Typer passes the default through here too, and that is a number already.
        return units.seconds(given) if isinstance(given, str) else given
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Folder = Annotated[
    Path, typer.Argument(metavar="[DIR]", envvar="TIDEGATE_PROJECT", help="The project's folder.")
]
FlowName = Annotated[str, typer.Argument(metavar="FLOW", autocompletion=names_of("flows"))]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Override a variable once.")
]
Host = Annotated[str, flag("host", "The address to listen on.")]
Port = Annotated[int, flag("port", "The gateway's port.", min=1, max=65535)]
Data = Annotated[Path | None, flag("data", "The data folder.", show_default="DIR/.tidegate")]
Nats = Annotated[str, flag("nats", "A broker's URL, or several with commas.", show_default=False)]
NatsMonitor = Annotated[
    str | None, flag("nats-monitor", "Each node's monitoring URL, if not on port 8222.")
]
_FILE: dict[str, Any] = {"exists": True, "dir_okay": False, "resolve_path": True}
EnvFile = Annotated[
    Path | None,
    flag("env-file", "Where `env` variables are read.", show_default="the project's .env", **_FILE),
]
NatsCreds = Annotated[Path | None, flag("nats-creds", "A NATS credentials file.", **_FILE)]
NatsCa = Annotated[Path | None, flag("nats-ca", "The broker's certificate authority.", **_FILE)]
NatsCert = Annotated[
    Path | None, flag("nats-cert", "A client certificate and its key, in one PEM file.", **_FILE)
]
Replicas = Annotated[
    int | None,
    flag("replicas", "Copies of the log.", min=1, max=5, show_default="3 on a cluster, else 1"),
]
AcceptUnsynced = Annotated[
    bool, flag("accept-unsynced", "Accept a broker that can lose triggers in a power cut.")
]
PublicUrl = Annotated[str | None, flag("public-url", "The gateway's address as senders see it.")]
Workers = Annotated[int, flag("workers", "How many worker processes a runner keeps.", min=1)]
WorkerMemory = Annotated[
    int,
    flag(
        "worker-memory",
        "How much a worker may grow before it is replaced.",
        parser=_size,
        metavar="SIZE",
        show_default=f"{Settings.worker_memory // units.MIB}MiB",
    ),
]
StopTimeout = Annotated[
    float,
    flag(
        "stop-timeout",
        "How long a stopping runner lets cycles in progress go on.",
        parser=_seconds,
        metavar="DURATION",
        show_default=f"{Settings.stop_timeout:g}s",
    ),
]
MaxStore = Annotated[
    int | None,
    flag(
        "max-store", "Disk space for triggers and bodies, as 20GiB.", parser=_size, metavar="SIZE"
    ),
]
HealthPort = Annotated[
    int | None, flag("health-port", "Serve /healthz, /readyz and /metrics here.", min=1, max=65535)
]
LogFormat = Annotated[Literal["text", "json"], flag("log-format", "How processes write their log.")]
Force = Annotated[
    bool,
    flag("force", "Allow undoing edits, replacing the project, losing state or repeating steps."),
]
DiscardWaiting = Annotated[
    bool, flag("discard-waiting", "Drop waiting triggers that the change would strand.")
]
FlowFilter = Annotated[
    str | None, typer.Option("--flow", help="Only this flow's.", autocompletion=names_of("flows"))
]
StatusFilter = Annotated[
    Status | None, typer.Option("--status", help="Only with this status.", case_sensitive=False)
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Show the log and the result, and exit with the outcome.")
]
Json = Annotated[bool, flag("json", "Print JSON.")]


def pairs(flag: str, texts: list[str] | None) -> list[tuple[str, str]]:
    parts = [text.partition("=") for text in texts or ()]
    if not all(name and equals for name, equals, _ in parts):
        raise typer.BadParameter("must be NAME=VALUE", param_hint=flag)
    return [(name, value) for name, _, value in parts]


def project_folder(given: Path) -> Path:
    """Keeps the links in the path, so that one can be pointed at a new release later."""
    # People sometimes give the project file instead of its folder.
    folder = given.parent if given.is_file() else given
    # Only the shell knows through which links it has come to the working folder.
    spelled = Path(os.path.normpath(Path(os.environ.get("PWD", "")).absolute() / folder))
    if spelled.resolve() != folder.resolve():
        spelled = Path(os.path.normpath(folder.absolute()))
    return spelled if spelled.resolve() == folder.resolve() else folder.resolve()


def settings(context: typer.Context) -> Settings:
    """Builds the settings from those parameters of a command that are named like a setting."""
    given = context.params
    project = project_folder(Path(given["folder"]))
    data = Path(given["data"] or discovery.data_folder(project)).resolve()
    named = {name: value for name, value in given.items() if name in Settings.__dataclass_fields__}
    named.update(project=project, data=data)
    return Settings(**named)
