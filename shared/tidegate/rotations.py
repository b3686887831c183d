"""Remembers which of the file's tokens were replaced through the API, so that none returns."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from tidegate import items
from tidegate.definitions import Project, Record, UrlTrigger, Webhook


class Rotation(Record, frozen=True):
    revoked: str
    token: str
    # The chosen address, by which the rotation follows a webhook or flow that is renamed.
    address: str | None


# By the key of the webhook or flow. They outlast its removal.
Rotations = Mapping[str, Rotation]


def note(known: Rotations, file: Project, live: Project) -> Rotations:
    """Compares the tokens in `live`, which may be only a part of the project, with the file's."""
    rotations = dict(known)
    for key, guarded in _guarded(live):
        filed = _find(file, key)
        if not (filed and filed.token and guarded.token):
            continue
        address = _address(guarded)
        for name in (key, *_at(known, address, filed.token)):
            if guarded.token == filed.token:
                rotations.pop(name, None)
            else:
                rotations[name] = Rotation(filed.token, guarded.token, address)
    return rotations


def standing(rotations: Rotations, file: Project) -> Rotations:
    """Without those for which the file now has another token than the revoked one."""
    return {
        key: rotation
        for key, rotation in rotations.items()
        if (filed := _find(file, key)) is None or filed.token == rotation.revoked
    }


def applied_to(file: Project, rotations: Rotations) -> Project:
    """The file with each revoked token replaced by the one that took its place."""
    table = items.of(file)
    for key, guarded in _guarded(file):
        for name in (key, *_at(rotations, _address(guarded), guarded.token)):
            if (rotation := rotations.get(name)) and rotation.revoked == guarded.token:
                rotated = replace(guarded, token=rotation.token)
                whole = isinstance(rotated, Webhook)
                table[key] = rotated if whole else replace(table[key], url_trigger=rotated)
                break
    return items.project(table)


def _guarded(project: Project) -> Iterator[tuple[str, Webhook | UrlTrigger]]:
    for name, webhook in project.webhooks.items():
        if webhook.token:
            yield f"webhooks.{name}", webhook
    for name, flow in project.flows.items():
        if flow.url_trigger and flow.url_trigger.token:
            yield f"flows.{name}", flow.url_trigger


def _find(project: Project, key: str) -> Webhook | UrlTrigger | None:
    table, _, name = key.partition(".")
    if table == "webhooks":
        return project.webhooks.get(name)
    return flow.url_trigger if (flow := project.flows.get(name)) else None


def _address(guarded: Webhook | UrlTrigger) -> str | None:
    if isinstance(guarded, Webhook):
        return guarded.path and f"path={guarded.path}"
    return guarded.id and f"id={guarded.id}"


def _at(rotations: Rotations, address: str | None, revoked: str | None) -> list[str]:
    return [
        k for k, r in rotations.items() if address and (r.address, r.revoked) == (address, revoked)
    ]
