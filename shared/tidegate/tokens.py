"""Tokens of addresses: a secret variable, or a literal that is kept only as a hash."""

import hashlib
import re
from typing import TypeVar

from msgspec.structs import replace

from tidegate.definitions import Project, Webhook

_HASH = re.compile(r"sha256:[0-9a-f]{64}")
Guarded = TypeVar("Guarded", bound=Webhook)


def hashed(token: bytes) -> str:
    return f"sha256:{hashlib.sha256(token).hexdigest()}"


def seal(address: Guarded) -> Guarded:
    token = address.token
    if not token or "${" in token or _HASH.fullmatch(token):
        return address
    return replace(address, token=hashed(token.encode()))


def seal_project(project: Project) -> Project:
    return replace(project, webhooks={name: seal(w) for name, w in project.webhooks.items()})
