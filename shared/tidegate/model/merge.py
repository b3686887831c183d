"""Merges what changed in the project file with what was edited through the API, key by key."""

from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from tidegate.basics.errors import Invalid
from tidegate.model import rotations
from tidegate.model.catalog import Catalog
from tidegate.model.changes import NeedsConsent
from tidegate.project import checks, flat_table
from tidegate.project.definitions import Project, digest
from tidegate.project.flat_table import same

_FORCE = "--force lets the file win"


class Merged(NamedTuple):
    project: Project
    # `filed` and `file` are stored in DefinitionsChanged, which explains them.
    filed: dict[str, str | None]
    file: Project | None = None


def merge(catalog: Catalog, file: Project, force: bool) -> Merged:
    """Returns the live project plus what changed in the file since it was last applied."""
    live, said = flat_table.of(catalog.project), flat_table.of(file)
    changed = _changed(flat_table.of(catalog.file), said, live)
    # With the rotated tokens in both versions of the file, not even force undoes a rotation.
    rotated = rotations.standing(catalog.rotations, file)
    old, new = (rotations.applied_to(one, rotated) for one in (catalog.file, file))
    new = rotations.inherited(new, old, catalog.rotations)
    before, now = flat_table.of(old), flat_table.of(new)
    clashes: list[str] = []
    whole = live | {key: now.get(key) for key in changed}
    merged = whole | {
        key: _blend(key, before.get(key), live.get(key), now.get(key), clashes)
        for key in changed
        if not _deleted(key, live)
    }
    if clashes and not force:
        keys = ", ".join(clashes)
        raise NeedsConsent(f"{keys} changed both in the file and through the API; {_FORCE}")
    if merged != whole:
        try:
            checks.check(flat_table.project(merged))
        except Invalid as error:
            if not force:
                why = f"the file does not go with edits made through the API ({error})"
                raise NeedsConsent(f"{why}; {_FORCE}") from None
            merged = whole
    unlike = {key: said.get(key) for key in changed if not same(said.get(key), merged[key])}
    return Merged(
        flat_table.project(merged),
        {key: digest(said.get(key)) for key in changed},
        flat_table.project(unlike) if unlike else None,
    )


def _deleted(key: str, live: dict[str, Any]) -> bool:
    """Tells whether a webhook is gone. Only a policy does that, so it is no edit to respect."""
    return key.startswith("webhooks.") and key not in live


def _changed(before: dict[str, Any], now: dict[str, Any], live: dict[str, Any]) -> list[str]:
    keys = [key for key in before | now if not same(before.get(key), now.get(key))]
    # A webhook that a policy has deleted comes back once a flow needs it again.
    flows = (now[key] for key in keys if key.startswith("flows.") and key in now)
    needed = {f"webhooks.{name}" for flow in flows for name in (flow.webhook, *flow.awaited)}
    return keys + [key for key in sorted(needed) if key in now and _deleted(key, live)]


def _blend(key: str, before: Any, live: Any, file: Any, clashes: list[str]) -> Any:
    """Merges three ways. If both sides changed a value, the file wins and `clashes` notes it."""
    if same(file, before):
        return live
    if same(live, before) or same(live, file):
        return file
    versions = (before, live, file)
    is_record = all(isinstance(one, Struct) for one in versions)
    # None stands for a missing key here, so a table that holds a JSON null counts as one value.
    if not (is_record or all(isinstance(v, dict) and None not in v.values() for v in versions)):
        clashes.append(key)
        return file
    old, ours, theirs = map(asdict, versions) if is_record else versions
    parts = {
        name: _blend(f"{key}.{name}", old.get(name), ours.get(name), theirs.get(name), clashes)
        for name in theirs | ours
    }
    if is_record:
        return type(file)(**parts)
    return {name: part for name, part in parts.items() if part is not None}
