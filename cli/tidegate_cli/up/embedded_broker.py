"""Configures the broker that `up` runs: on loopback, with a password and synced writes."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tidegate.basics.errors import CannotStart
from tidegate.basics.private_files import kept_secret, write_private
from tidegate.basics.units import KIB, MIB
from tidegate.service import broker, ports

# With less free space than this, a restarted broker would fail again at once.
_ROOM_NEEDED = 2 * MIB

# `max_file_store` is huge because its default follows free disk space, and the broker would
# refuse to load its own streams once the disk is fuller than when they were made.
_CONFIG = """\
# Written by `tidegate up` at each start.
listen: "127.0.0.1:{port}"
max_payload: 2MB
jetstream {{
  store_dir: "store"
  sync_interval: always
  max_file_store: 1000TB
}}
accounts {{
  TIDEGATE {{
    jetstream: enabled
    users: [{{user: tidegate, password: "{password}"}}]
    imports: [{{service: {{account: SYS, subject: "{settings}"}}}}]
  }}
  SYS {{
    exports: [{{service: "{settings}"}}]
  }}
}}
system_account: SYS
log_file: "nats.log"
logfile_size_limit: 10MB
logfile_max_num: 2
"""


class EmbeddedBroker(NamedTuple):
    """The broker's command must be run in `folder`, since its configuration has relative paths."""

    url: str
    command: list[str]
    folder: Path

    async def listening(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.url).port)
                return writer.close()
            await asyncio.sleep(0.02)

    def disk_error(self) -> str | None:
        """Makes a trial write to the broker's folder, and returns the error if it fails."""
        try:
            with tempfile.TemporaryFile(dir=self.folder, buffering=0) as file:
                for _ in range(_ROOM_NEEDED // len(block := os.urandom(64 * KIB))):
                    file.write(block)
                os.fsync(file.fileno())
        except OSError as error:
            return error.strerror
        return None

    def last_words(self) -> str:
        with contextlib.suppress(OSError):
            return "\n".join((self.folder / "nats.log").read_text().splitlines()[-3:])
        return ""


def configure(binary: Path, folder: Path) -> EmbeddedBroker:
    password, port = kept_secret(folder / "password"), _port(folder / "url")
    config = _CONFIG.format(port=port, password=password, settings=broker.SERVER_SETTINGS)
    write_private(folder / "nats.conf", config)
    url = f"nats://tidegate:{password}@127.0.0.1:{port}"
    write_private(folder / "url", url + "\n")
    return EmbeddedBroker(url, [str(binary), "--config", str(folder / "nats.conf")], folder)


def _port(last_url: Path) -> int:
    """Keeps the broker's last port if that is free, so that subscribers find it again."""
    with contextlib.suppress(OSError, ValueError, CannotStart):
        port = urlsplit(last_url.read_text().strip()).port or 0
        ports.check_free("127.0.0.1", port)
        return port
    return ports.any_free()


def default_max_store(folder: Path) -> int:
    """Gives half of the space that the log could take, leaving room for outcomes and projection."""
    used = sum(path.stat().st_size for path in folder.rglob("*.blk"))
    return max((shutil.disk_usage(folder).free + used) // 2, 128 * MIB)
