"""Writes files that only their owner may read, such as the admin token and backups."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def kept_secret(path: Path) -> str:
    """Returns the secret in this file, which is created with a random one on first use."""
    if not path.exists():
        write_private(path, secrets.token_hex(24) + "\n")
    return path.read_text().strip()


def write_private(path: Path, text: str) -> None:
    with private_file(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def private_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file for writing that appears at `path` only once it is whole and on disk."""
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        # The error of a failed write has no file name, which the operator needs to see.
        error.filename = error.filename or str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
