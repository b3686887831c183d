"""Holds a service's settings, which the command fills from flags and `TIDEGATE_*` variables."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tidegate.basics.errors import CannotStart
from tidegate.basics.private_files import kept_secret
from tidegate.basics.units import MIB

SERVICES = ("gateway", "scheduler", "runner", "queue")
# This is EX_CONFIG of sysexits.h, and tells a supervisor that starting again will not help.
EXIT_CANNOT_START = 78
_PASSED = "TIDEGATE_SETTINGS"


@dataclass(frozen=True)
class Settings:
    nats: str = field(repr=False)
    project: Path
    data: Path
    env_file: Path | None = None
    host: str = "127.0.0.1"
    port: int = 8080
    public_url: str | None = None
    health_port: int | None = None
    workers: int = 32
    worker_memory: int = 512 * MIB
    stop_timeout: float = 30.0
    max_store: int | None = None
    nats_creds: Path | None = None
    nats_ca: Path | None = None
    nats_cert: Path | None = None
    replicas: int | None = None
    nats_monitor: str | None = None
    accept_unsynced: bool = False
    # `up` keeps this many processes of each service running. Under `serve` it is empty.
    copies: dict[str, int] = field(default_factory=dict)

    @property
    def shares_port(self) -> bool:
        return self.copies.get("gateway", 1) > 1

    def folder(self, *names: str) -> Path:
        """Returns a folder within the data folder. If it is new, only this user may read it."""
        folder = self.data.joinpath(*names)
        try:
            self.data.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CannotStart(f"cannot use the data folder {folder}: {error.strerror}") from None
        return folder

    def for_a_child(self) -> dict[str, str]:
        """Passes the settings in the environment, because other users can see arguments."""
        return os.environ | {_PASSED: msgspec.json.encode(self, enc_hook=str).decode()}

    @classmethod
    def from_the_parent(cls) -> "Settings":
        return msgspec.json.decode(os.environ[_PASSED], type=cls, dec_hook=lambda _, to: Path(to))

    def admin_token(self) -> str:
        return os.environ.get("TIDEGATE_ADMIN_TOKEN") or kept_secret(self.folder() / "admin-token")
