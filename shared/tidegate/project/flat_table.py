"""Converts a project to and from one flat table, with keys like `timezone` and `flows.orders`."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from tidegate.project.definitions import General, Project, digest

_TABLES = ("variables", "webhooks", "flows", "topics")


def of(project: Project) -> dict[str, Any]:
    tables = ((table, getattr(project, table)) for table in _TABLES)
    items = {f"{table}.{name}": item for table, named in tables for name, item in named.items()}
    # A setting at its default is one that the file does not mention.
    general = {k: v for k, v in asdict(project.general).items() if v != getattr(General(), k)}
    return general | items


def project(items: Mapping[str, Any]) -> Project:
    """Builds a project from a flat table, leaving out the items that are None."""
    fields: dict[str, Any] = {table: {} for table in _TABLES}
    for key, item in items.items():
        table, _, name = key.partition(".")
        if item is not None:
            (fields[table] if name else fields)[name or key] = item
    return Project(**fields)


def same(one: object, other: object) -> bool:
    """Compares more strictly than `==`, to which the defaults `1` and `true` are equal."""
    return one is other or (one == other and digest(one) == digest(other))
