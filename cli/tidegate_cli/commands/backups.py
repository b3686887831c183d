"""Commands that back the log up and restore it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidegate.basics.errors import CannotStart
from tidegate.service.settings import Settings
from tidegate_cli import show
from tidegate_cli.commands import options
from tidegate_cli.up import data_lock, discovery

if TYPE_CHECKING:
    from nats.aio.client import Client

commands = typer.Typer()


@contextlib.asynccontextmanager
async def _with_broker(settings: Settings) -> AsyncIterator[Settings]:
    """Uses the outside broker or a running `up`'s, or else starts the data folder's for a while."""
    from tidegate_cli.up import embedded_broker, nats_binary
    from tidegate_cli.up.supervisor import Supervisor

    if settings.nats:
        yield settings
    elif data_lock.is_held(settings.data):
        yield replace(settings, nats=(settings.data / "broker" / "url").read_text().strip())
    else:
        supervisor = Supervisor(data_lock.acquire(settings.folder()))
        embedded = embedded_broker.configure(nats_binary.find(), settings.folder("broker"))
        try:
            supervisor.start("broker", embedded.command, {}, embedded.folder, holds_lock=True)
            started: asyncio.Future[Any] = asyncio.create_task(embedded.listening())
            await asyncio.wait([started, supervisor.gave_up], return_when=asyncio.FIRST_COMPLETED)
            if not started.done():
                raise CannotStart(f"the broker could not start\n{embedded.last_words()}")
            yield replace(settings, nats=embedded.url)
        finally:
            await supervisor.stop("broker")
            supervisor.close()


async def _on_broker(settings: Settings, work: Callable[["Client"], Awaitable[int]]) -> int:
    import nats

    from tidegate.service import broker

    async def quiet(_: Exception) -> None:
        pass

    try:
        async with _with_broker(settings) as reached:
            chosen = broker.options(reached)
            chosen.update(allow_reconnect=False, max_reconnect_attempts=1, error_cb=quiet)
            async with await nats.connect(**chosen) as client:
                return await work(client)
    except nats.errors.Error as error:
        raise CannotStart(f"cannot work with the broker: {error}") from None
    except OSError as error:
        raise CannotStart(str(error)) from None


def _report(done: str, file: Path, triggers: int, json: bool) -> None:
    if json:
        return show.as_json({"file": str(file), "triggers": triggers})
    return show.say(f"{done} {file}. Triggers: {triggers}.")


@commands.command()
def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The file to write.", dir_okay=False)],
    folder: options.Folder = Path(),
    data: options.Data = None,
    nats: options.Nats = "",
    nats_creds: options.NatsCreds = None,
    nats_ca: options.NatsCa = None,
    nats_cert: options.NatsCert = None,
    json: options.Json = False,
) -> None:
    """Write the whole log to one file, while Tidegate runs or not."""
    from tidegate_cli.backup import save

    settings = options.settings(context)
    if not (nats or data):
        # A running `up` may have been given another data folder than the project's own.
        with contextlib.suppress(discovery.NotFound):
            settings = replace(settings, data=Path(discovery.find(settings.project).data))
    if not (nats or json):
        show.complain(f"Saving the log in {settings.data}")
    if not nats and not (settings.data / "broker").is_dir():
        raise CannotStart(f"there is no log in {settings.data}; name the project, --data or --nats")
    _report("Wrote", file, asyncio.run(_on_broker(settings, lambda c: save(c, file))), json)


@commands.command()
def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A backup.", exists=True, dir_okay=False)],
    folder: options.Folder = Path(),
    data: options.Data = None,
    nats: options.Nats = "",
    nats_creds: options.NatsCreds = None,
    nats_ca: options.NatsCa = None,
    nats_cert: options.NatsCert = None,
    replicas: options.Replicas = None,
    json: options.Json = False,
) -> None:
    """Load a backup into an empty broker or data folder."""
    from tidegate.service import broker
    from tidegate_cli.backup import check, restore

    async def work(client: "Client") -> int:
        broker.check_server(client)
        return await restore(client, file, broker.replicas(client, settings))

    settings = options.settings(context)
    check(file)
    _report("Restored", file, asyncio.run(_on_broker(settings, work)), json)
