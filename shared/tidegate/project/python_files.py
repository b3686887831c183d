"""Reads a project's Python files, without walking through what else lies in its folder."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

# Each file's content is kept by its path in the project, as bytes since not every path is text.
Sources = dict[bytes, bytes]

# A folder is taken to hold only data if no Python file turns up among this many entries below it.
_SEARCHED_ENTRIES = 2000
_NOT_OURS = ("__pycache__", "node_modules", "site-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# These errors are ignored, because a file that is gone or unreadable cannot be imported either.
_OUT_OF_REACH = (FileNotFoundError, NotADirectoryError, PermissionError)


def read(project: Path) -> Sources:
    """Raises OSError if the folder itself cannot be read."""
    with os.scandir(project) as found:
        sources, top = {}, list(found)
    for path in _files(project, top, frozenset()):
        with contextlib.suppress(*_OUT_OF_REACH):
            sources[os.fsencode(path.relative_to(project))] = path.read_bytes()
    return sources


def folders(project: Path, sources: Sources) -> set[Path]:
    """Returns the folders of these files, with those below them in which code may appear next."""
    found = {project, *(project / up for name in sources for up in Path(os.fsdecode(name)).parents)}
    found.update(*(_subfolders(_entries(folder, _SEARCHED_ENTRIES)) for folder in list(found)))
    return set(filter(os.path.isdir, found))


def digest(sources: Sources) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(sorted(sources.items()))).hexdigest()[:20]


def _files(folder: Path, entries: list[os.DirEntry[str]], above: frozenset[Path]) -> Iterator[Path]:
    # A symbolic link may lead back to a folder above, which would make the walk endless.
    if (real := folder.resolve()) in above:
        return
    yield from (Path(entry) for entry in entries if _is_source(entry))
    for child in _subfolders(entries):
        for found in _code_folders(child):
            yield from _files(found, _entries(found), above | {real})


def _code_folders(top: Path) -> Iterator[Path]:
    """Yields the folder if it holds Python files, or else the nearest ones below it that do."""
    folders, left = deque([top]), _SEARCHED_ENTRIES
    while folders and left > 0:
        folder = folders.popleft()
        entries = _entries(folder, left)
        if any(entry.name in _ENVIRONMENT_MARKS for entry in entries):
            continue
        if any(map(_is_source, entries)) or os.path.isfile(folder / "__init__.py"):  # noqa: PTH113
            yield folder
        elif (left := left - len(entries)) > 0:
            folders += _subfolders(entries)


def _entries(folder: Path, limit: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, limit))
    except _OUT_OF_REACH:
        return []


def _is_source(entry: os.DirEntry[str]) -> bool:
    named = entry.name.endswith(".py") and not entry.name.startswith(".")
    # For a link that loops, os.path returns False, while the entry's own methods raise.
    return named and os.path.isfile(entry)  # noqa: PTH113


def _subfolders(entries: list[os.DirEntry[str]]) -> list[Path]:
    return sorted(
        Path(entry)
        for entry in entries
        if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())  # noqa: PTH112
        and not (entry.name.startswith(".") or entry.name in _NOT_OURS)
    )
