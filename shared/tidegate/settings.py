"""How one service is set up. The command line fills it from flags and `TIDEGATE_*` variables."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

SERVICES = ("gateway", "scheduler", "runner", "queue")
# sysexits' EX_CONFIG: starting again will not help.
EXIT_CANNOT_START = 78


class CannotStart(Exception):
    """Something that only the operator can put right."""


@dataclass(frozen=True)
class Settings:
    nats: str = field(repr=False)
    project: Path
    data: Path
    host: str = "127.0.0.1"
    port: int = 8080
    public_url: str | None = None
    health_port: int | None = None
    workers: int = 32
    max_store: int | None = None
    nats_creds: Path | None = None
    nats_ca: Path | None = None
    nats_cert: Path | None = None
    replicas: int | None = None
    nats_monitor: str | None = None
    accept_unsynced: bool = False

    def folder(self, *names: str) -> Path:
        """A folder for data that only this user may read."""
        folder = self.data.joinpath(*names)
        try:
            self.data.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CannotStart(f"cannot use the data folder {folder}: {error.strerror}") from None
        return folder

    def admin_token(self) -> str:
        return os.environ.get("TIDEGATE_ADMIN_TOKEN") or kept_secret(self.folder() / "admin-token")


def kept_secret(path: Path) -> str:
    """A random secret that is made on first use."""
    if not path.exists():
        write_private(path, secrets.token_hex(24) + "\n")
    return path.read_text().strip()


def write_private(path: Path, text: str) -> None:
    with private_file(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def private_file(path: Path) -> Iterator[IO[bytes]]:
    """Only this user may read it, and it appears only when it is whole and on disk."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        # A failed write names no file.
        error.filename = error.filename or str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
