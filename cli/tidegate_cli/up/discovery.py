"""Lets client commands find a running `tidegate up` on this machine."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from tidegate.basics.private_files import write_private
from tidegate.project import project_file
from tidegate_cli.up import data_lock
from tidegate_cli.up.nats_binary import cache_folder


class NotFound(Exception):
    pass


class Running(Struct):
    url: str
    token: str
    project: str
    data: str
    env_file: str | None


def _pointers() -> Path:
    return cache_folder() / "running"


def _path_digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _link_note(project: Path) -> Path:
    return cache_folder() / "linked" / _path_digest(project)


def data_folder(project: Path) -> Path:
    """Gives the default data folder. A link that now points at a new release keeps its old one."""
    own = project / ".tidegate"
    with contextlib.suppress(OSError):
        earlier = Path(os.fsdecode(_link_note(project).read_bytes()))
        if earlier.is_dir() and not own.exists():
            return earlier
    return own


def _write_pointer(pointer: Path, data: Path) -> None:
    with contextlib.suppress(OSError):
        pointer.parent.mkdir(parents=True, exist_ok=True)
        pointer.write_bytes(os.fsencode(data))


@contextlib.contextmanager
def announce(data: Path, running: Running) -> Iterator[None]:
    """Makes this `up` findable. The cache only points to the data folder, which has the token."""
    write_private(data / "up.json", msgspec.json.encode(running).decode())
    pointer, project = _pointers() / _path_digest(data), Path(running.project)
    _write_pointer(pointer, data)
    if project != project.resolve() and data == data_folder(project).resolve():
        _write_pointer(_link_note(project), data)
    try:
        yield
    finally:
        for path in (pointer, data / "up.json"):
            with contextlib.suppress(OSError):
                path.unlink()


def _running_in(data: Path) -> Running | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if data_lock.is_held(data):
            return msgspec.json.decode((data / "up.json").read_bytes(), type=Running)
    return None


def all_running() -> list[Running]:
    found = []
    for pointer in _pointers().glob("*"):
        with contextlib.suppress(OSError):
            found.append(_running_in(Path(os.fsdecode(pointer.read_bytes()))))
    return list(filter(None, found))


def project_around() -> Path | None:
    here = Path.cwd()
    return next((f for f in (here, *here.parents) if (f / project_file.NAME).exists()), None)


def find(project: Path | None) -> Running:
    """Finds the `up` of the given project, or of the one around here, or else the only one."""
    if data := os.environ.get("TIDEGATE_DATA"):
        if running := _running_in(Path(data)):
            return running
        raise NotFound(f"no `tidegate up` is running with TIDEGATE_DATA={data}")
    project = project.resolve() if project else project_around()
    if project and (running := _running_in(project / ".tidegate")):
        return running
    # Another project's `up` is never chosen, since the command would change the wrong project.
    candidates = [r for r in all_running() if not project or Path(r.project).resolve() == project]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        listing = ", ".join(f"{r.project} at {r.url}" for r in candidates)
        raise NotFound(f"several are running ({listing}); go to one's folder or set TIDEGATE_DATA")
    raise NotFound(
        f"no `tidegate up` is running{f' for {project}' if project else ''}; start one, or set "
        "TIDEGATE_URL and TIDEGATE_ADMIN_TOKEN"
    )
