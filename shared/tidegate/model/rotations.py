"""Remembers which of the file's tokens were replaced through the API, so no apply restores one."""

from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from tidegate.project import flat_table
from tidegate.project.definitions import Project, Record, UrlTrigger, Webhook


class Rotation(Record, frozen=True):
    revoked: str
    token: str
    # The chosen path or id lets the rotation follow a webhook or flow that is renamed.
    address: str | None


# Rotations are kept by keys such as `webhooks.orders`, even after that webhook or flow is removed.
Rotations = Mapping[str, Rotation]


def note(known: Rotations, file: Project, live: Project) -> Rotations:
    """Records a rotation where a token in `live`, which may be partial, is not the file's."""
    rotations = dict(known)
    for key, guarded in _guarded(live):
        filed = _find(file, key)
        if not (filed and filed.token and guarded.token):
            continue
        address = _address(guarded)
        for name in (key, *_keys_at(known, address, filed.token)):
            # The entry is removed even if it is set again, so that the newest rotation comes last.
            rotations.pop(name, None)
            if guarded.token != filed.token:
                rotations[name] = Rotation(filed.token, guarded.token, address)
    return rotations


def standing(rotations: Rotations, file: Project) -> Rotations:
    """Drops the rotations for which the file now has another token than the revoked one."""
    return {
        key: rotation
        for key, rotation in rotations.items()
        if (filed := _find(file, key)) is None or filed.token == rotation.revoked
    }


def applied_to(file: Project, rotations: Rotations) -> Project:
    """Returns the file with each revoked token replaced by the one that took its place."""

    def successor(key: str, guarded: Webhook | UrlTrigger) -> str | None:
        found = map(rotations.get, (key, *_keys_at(rotations, _address(guarded), guarded.token)))
        return next((r.token for r in found if r and r.revoked == guarded.token), None)

    return _with_tokens(file, successor)


def inherited(file: Project, before: Project, rotations: Rotations) -> Project:
    """Replaces revoked tokens under names new to the file, so that a rename revives none."""
    successors = {rotation.revoked: rotation.token for rotation in rotations.values()}
    return _with_tokens(
        file,
        lambda key, guarded: None if _find(before, key) else successors.get(guarded.token or ""),
    )


def _with_tokens(
    file: Project, successor: Callable[[str, Webhook | UrlTrigger], str | None]
) -> Project:
    table = flat_table.of(file)
    for key, guarded in _guarded(file):
        if token := successor(key, guarded):
            rotated = replace(guarded, token=token)
            whole = isinstance(rotated, Webhook)
            table[key] = rotated if whole else replace(table[key], url_trigger=rotated)
    return flat_table.project(table)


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


def _keys_at(rotations: Rotations, address: str | None, revoked: str | None) -> list[str]:
    wanted = (address, revoked)
    return [key for key, r in rotations.items() if address and (r.address, r.revoked) == wanted]
