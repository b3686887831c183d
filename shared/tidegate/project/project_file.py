"""Reads `tidegate.toml` into a checked project, and renders a project as TOML."""

import tomllib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from tidegate.basics.errors import Fault, Invalid
from tidegate.basics.units import MIB
from tidegate.project import checks, conversion, tokens
from tidegate.project.definitions import Project

NAME = "tidegate.toml"
MAX_SIZE = 32 * MIB


def load(folder: Path) -> Project:
    """Returns the checked project, with literal tokens already replaced by their hashes."""
    path = folder / NAME
    try:
        if path.stat().st_size > MAX_SIZE:
            raise _unreadable(f"{path} is larger than 32 MiB")
        return parse(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise _unreadable(f"there is no {path}; `tidegate init` writes one") from None
    except OSError as error:
        raise _unreadable(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise _unreadable(f"{path} is not UTF-8 (line {line}); save it as UTF-8") from None


def parse(text: str) -> Project:
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise _unreadable(f"{NAME} is nested too deeply") from None
    except ValueError as error:
        raise _unreadable(f"{NAME} is not valid TOML: {error}") from None
    project = tokens.seal_project(conversion.convert(document, Project))
    checks.check(project)
    return project


def _unreadable(message: str) -> Invalid:
    return Invalid([Fault("", message)])


def render(project: Project) -> str:
    """Returns the text of a project file, in which literal tokens appear as their hashes."""
    import tomli_w

    try:
        return tomli_w.dumps(_as_toml(project))
    except TypeError:
        raise _unreadable("a definition holds a JSON null, which TOML cannot say") from None


def _as_toml(value: Any) -> Any:
    if isinstance(value, Struct):
        said = msgspec.to_builtins(value)
        fields = (field for field in msgspec.structs.fields(value) if field.encode_name in said)
        return {field.name.rstrip("_"): _as_toml(getattr(value, field.name)) for field in fields}
    if isinstance(value, dict):
        return {key: _as_toml(item) for key, item in value.items()}
    return list(map(_as_toml, value)) if isinstance(value, list) else value
