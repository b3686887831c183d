"""Replaces a project's literal tokens by their hashes, so that no token is ever stored."""

import hashlib
import re
from typing import TypeVar

from msgspec.structs import replace

from tidegate.project.definitions import Flow, Project, Reader, UrlTrigger, User, Webhook

_HASH = re.compile(r"sha256:[0-9a-f]{64}")
Token = TypeVar("Token", str, str | None)
Guarded = TypeVar("Guarded", Webhook, UrlTrigger, Reader, User)


def hashed(token: bytes) -> str:
    return f"sha256:{hashlib.sha256(token).hexdigest()}"


def _sealed(token: Token) -> Token | str:
    literal = token and "${" not in token and not _HASH.fullmatch(token)
    return hashed(token.encode()) if token and literal else token


def seal(address: Guarded) -> Guarded:
    if isinstance(address, Webhook) and (verify := address.verify):
        verify = replace(verify, verify_token=_sealed(verify.verify_token))
        address = replace(address, verify=verify)
    return replace(address, token=_sealed(address.token))


def seal_flow(flow: Flow) -> Flow:
    return replace(flow, url_trigger=seal(flow.url_trigger)) if flow.url_trigger else flow


def seal_project(project: Project) -> Project:
    return replace(
        project,
        webhooks={name: seal(webhook) for name, webhook in project.webhooks.items()},
        readers={name: seal(reader) for name, reader in project.readers.items()},
        users={name: seal(user) for name, user in project.users.items()},
        flows={name: seal_flow(flow) for name, flow in project.flows.items()},
    )


def of(project: Project) -> dict[str, str | None]:
    """Returns every token and signing secret that guards an address, by the path of its key."""
    found = {f"webhooks.{name}.token": hook.token for name, hook in project.webhooks.items()}
    found |= {f"readers.{name}.token": reader.token for name, reader in project.readers.items()}
    found |= {f"users.{name}.token": user.token for name, user in project.users.items()}
    for name, hook in project.webhooks.items():
        # Only the first secret has to be set: during a rotation the old one may be gone.
        if hook.verify and hook.verify.secrets:
            found[f"webhooks.{name}.verify.secret"] = hook.verify.secrets[0]
            found[f"webhooks.{name}.verify.verify_token"] = hook.verify.verify_token
    for name, flow in project.flows.items():
        if flow.url_trigger and flow.url_trigger.mode != "off":
            found[f"flows.{name}.url_trigger.token"] = flow.url_trigger.token
    return found
