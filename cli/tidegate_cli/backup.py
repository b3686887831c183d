"""Writes and restores backups, which are zip files with the broker's snapshot of each stream."""

import json
import re
import zipfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from nats.aio.client import Client

from tidegate.basics.errors import CannotStart
from tidegate.basics.ids import short_id
from tidegate.basics.private_files import private_file
from tidegate.basics.units import KIB
from tidegate.store import restoring, streams
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses
from tidegate.store.troubles import persist
from tidegate_cli import progress

# A stream is saved before those it refers to, so a live backup points at nothing that it lacks.
_STREAMS = (
    streams.RUNS,
    streams.TRIGGERS,
    *map(streams.bucket_stream, streams.BODY_BUCKETS),
    streams.bucket_stream(streams.DEFINITION_BUCKET),
    streams.DEFINITIONS,
)
# A log of format 1 has no bucket for copies.
_NEEDED = set(_STREAMS) - {streams.bucket_stream(streams.COPY_BUCKET)}
_CHUNK = 512 * KIB
_TIMEOUT = 60
# The broker checks and indexes a whole stream before it answers the last chunk.
_LAST_CHUNK_TIMEOUT = 3600
_TRIES = 3


def _plain(stream: str) -> str:
    return re.split("[-_]", stream)[-1].lower()


def _checked(data: bytes) -> dict[str, Any]:
    reply: dict[str, Any] = json.loads(data or "{}")
    if "error" in reply:
        raise CannotStart(f"the broker refused: {reply['error']['description']}")
    return reply


async def _ask(client: Client, api: str, **request: Any) -> dict[str, Any]:
    reply = await client.request(f"$JS.API.STREAM.{api}", json.dumps(request).encode(), _TIMEOUT)
    return _checked(reply.data)


async def _existing_streams(client: Client) -> set[str]:
    return set((await _ask(client, "NAMES"))["streams"] or ()) & set(_STREAMS)


async def _snapshot(client: Client, stream: str, archive: zipfile.ZipFile) -> dict[str, Any]:
    chunks = await client.subscribe(inbox := client.new_inbox())
    reply = await _ask(client, f"SNAPSHOT.{stream}", deliver_subject=inbox, chunk_size=_CHUNK)
    with (
        archive.open(f"{stream}.snapshot", "w", force_zip64=True) as file,
        progress.shown(f"Saving {_plain(stream)}") as advance,
    ):
        while (chunk := await chunks.next_msg(_TIMEOUT)).data:
            file.write(chunk.data)
            advance(len(chunk.data))
            if chunk.reply:
                await chunk.respond(b"")
    if (headers := chunk.headers or {}).get("Status", "204") != "204":
        raise CannotStart(f"the broker broke off the snapshot: {headers.get('Description')}")
    archive.writestr(f"{stream}.json", json.dumps({k: reply[k] for k in ("config", "state")}))
    return dict(reply["state"])


async def _write(client: Client, file: IO[bytes], present: list[str]) -> int:
    for _ in range(_TRIES):
        file.seek(0)
        file.truncate()
        revision = (await _ask(client, f"INFO.{streams.DEFINITIONS}"))["state"]["last_seq"]
        with zipfile.ZipFile(file, "w") as archive:
            states = {stream: await _snapshot(client, stream, archive) for stream in present}
        # Definitions and triggers refer to each other, so a changed definition means a new try.
        if states[streams.DEFINITIONS]["last_seq"] == revision:
            return int(states[streams.TRIGGERS]["messages"])
    raise CannotStart("the definitions kept changing during the backup; try again without applying")


async def save(client: Client, path: Path) -> int:
    """Writes a backup to `path`, and returns the number of triggers in it."""
    if not (existing := await _existing_streams(client)) >= _NEEDED:
        raise CannotStart("this broker holds no Tidegate log")
    with private_file(path) as file:
        return await _write(client, file, [stream for stream in _STREAMS if stream in existing])


def check(path: Path) -> None:
    """Reads the whole file, so that a damaged one is refused before anything is restored."""
    wanted = {f"{stream}.{part}" for stream in _NEEDED for part in ("json", "snapshot")}
    try:
        with zipfile.ZipFile(path) as archive, progress.shown("Checking the backup"):
            whole = wanted <= set(archive.namelist()) and archive.testzip() is None
    # Damage to the zip's directory shows as an odd offset, name, method or flag.
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError):
        whole = False
    if not whole:
        raise CannotStart(f"{path} is not a Tidegate backup, or is damaged")
    with zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read(f"{streams.DEFINITIONS}.json"))
    streams.check_format(saved["config"]["metadata"])


async def _load(client: Client, stream: str, archive: zipfile.ZipFile, replicas: int) -> int:
    saved = json.loads(archive.read(f"{stream}.json"))
    saved["config"]["num_replicas"] = replicas
    if stream == streams.DEFINITIONS:
        # A new id makes projections rebuild, since one of the old log may be ahead of the backup.
        saved["config"]["metadata"][streams.LOG_ID] = short_id()
    subject = (await _ask(client, f"RESTORE.{stream}", **saved))["deliver_subject"]
    size = archive.getinfo(name := f"{stream}.snapshot").file_size
    with archive.open(name) as file, progress.shown(f"Restoring {_plain(stream)}", size) as advance:
        while chunk := file.read(_CHUNK):
            _checked((await client.request(subject, chunk, _TIMEOUT)).data)
            advance(len(chunk))
        _checked((await client.request(subject, b"", _LAST_CHUNK_TIMEOUT)).data)
    return int(saved["state"]["messages"])


async def restore(client: Client, path: Path, replicas: int) -> int:
    """Returns the number of triggers. Services refuse a half-restored log by its missing stream."""
    if await _existing_streams(client):
        raise CannotStart(
            "this broker already holds a Tidegate log, which restore never overwrites; "
            "use an empty broker or data folder, before any service has started on it"
        )
    with zipfile.ZipFile(path) as archive:
        *first, last = (stream for stream in _STREAMS if f"{stream}.json" in archive.namelist())
        counts = {stream: await _load(client, stream, archive, replicas) for stream in first}
        with progress.shown("Making the streams agree"):
            await _reconcile(client)
        await _load(client, last, archive, replicas)
    return counts[streams.TRIGGERS]


async def _reconcile(client: Client) -> None:
    await (log := Log("cli")).attach(client)
    with TemporaryDirectory() as folder, closing(OpenPauses(log, Path(folder))) as index:
        await persist("make the streams agree", lambda: restoring.reconcile(log, index))
