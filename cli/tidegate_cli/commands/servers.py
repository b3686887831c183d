"""Commands that run Tidegate."""

import os
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tidegate.basics import lean_imports
from tidegate.basics.errors import CannotStart
from tidegate.service.settings import SERVICES, Settings
from tidegate_cli.commands import options
from tidegate_cli.serve import run

commands = typer.Typer()


class ServiceName(StrEnum):
    GATEWAY = "gateway"
    SCHEDULER = "scheduler"
    RUNNER = "runner"
    QUEUE = "queue"


def _settings(context: typer.Context) -> Settings:
    # The format goes into the environment, because child processes read it from there too.
    os.environ["TIDEGATE_LOG_FORMAT"] = context.params["log_format"]
    return options.settings(context)


@commands.command()
def up(
    context: typer.Context,
    folder: options.Folder = Path(),
    host: options.Host = Settings.host,
    port: options.Port = Settings.port,
    data: options.Data = None,
    env_file: options.EnvFile = None,
    nats: options.Nats = "",
    nats_creds: options.NatsCreds = None,
    nats_ca: options.NatsCa = None,
    nats_cert: options.NatsCert = None,
    replicas: options.Replicas = None,
    nats_monitor: options.NatsMonitor = None,
    accept_unsynced: options.AcceptUnsynced = False,
    public_url: options.PublicUrl = None,
    workers: options.Workers = Settings.workers,
    worker_memory: options.WorkerMemory = Settings.worker_memory,
    stop_timeout: options.StopTimeout = Settings.stop_timeout,
    max_store: options.MaxStore = None,
    log_format: options.LogFormat = "text",
    force: options.Force = False,
    discard_waiting: options.DiscardWaiting = False,
    gateways: Annotated[
        int, options.flag("gateways", "How many gateways share the port.", min=1, max=64)
    ] = 1,
    runners: Annotated[
        int, options.flag("runners", "How many runners to keep.", min=1, max=64)
    ] = 1,
    watch: Annotated[
        bool, options.flag("watch", "Apply each saved change, and print each finished trigger.")
    ] = False,
) -> None:
    """Run a project: start a broker, apply the file, and keep every service running."""
    lean_imports.load(nats)
    from tidegate_cli.up.main import Wishes, up

    copies = dict.fromkeys(SERVICES, 1) | {"gateway": gateways, "runner": runners}
    up(replace(_settings(context), copies=copies), Wishes(force, discard_waiting, watch))


@commands.command()
def serve(
    context: typer.Context,
    service: Annotated[ServiceName, typer.Argument(help="The service to run.")],
    folder: options.Folder = Path(),
    host: options.Host = Settings.host,
    port: options.Port = Settings.port,
    data: options.Data = None,
    env_file: options.EnvFile = None,
    nats: options.Nats = "",
    nats_creds: options.NatsCreds = None,
    nats_ca: options.NatsCa = None,
    nats_cert: options.NatsCert = None,
    replicas: options.Replicas = None,
    nats_monitor: options.NatsMonitor = None,
    accept_unsynced: options.AcceptUnsynced = False,
    public_url: options.PublicUrl = None,
    workers: options.Workers = Settings.workers,
    worker_memory: options.WorkerMemory = Settings.worker_memory,
    stop_timeout: options.StopTimeout = Settings.stop_timeout,
    max_store: options.MaxStore = None,
    log_format: options.LogFormat = "text",
    health_port: options.HealthPort = None,
) -> None:
    """Run one service against a broker."""
    if not nats:
        raise CannotStart("name the broker with --nats or TIDEGATE_NATS")
    run(service, _settings(context))
