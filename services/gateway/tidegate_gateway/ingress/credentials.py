"""Checks senders' tokens, and keeps secrets out of the headers and queries that are stored."""

import hmac
import os
import time
from collections.abc import Mapping

from tidegate.bodies import encoding
from tidegate.model.catalog import Catalog
from tidegate.project import templates, tokens
from tidegate.project.secrets import Secrets
from tidegate_gateway.http.incoming import Incoming
from tidegate_gateway.http.problems import HttpError


class Credentials:
    def __init__(self, secrets: Secrets, admin_token: str) -> None:
        self._secrets = secrets
        self._admin_token = admin_token
        self._known: list[str] = []
        self._known_at = (-1, 0)
        self._compared: set[str] = set()
        self._compared_at = -1

    def check_token(
        self,
        catalog: Catalog,
        token: str | None,
        request: Incoming,
        challenge: Mapping[str, str] | None = None,
    ) -> None:
        if token is None:
            return
        if not request.tokens:
            ways = "?t=, as Authorization: Bearer, or as a Basic password"
            raise HttpError(401, f"the token is missing; send it as {ways}", challenge)
        request.admitted = self.matching(catalog, token, request.tokens)
        if not request.admitted:
            is_basic = request.headers.get("authorization", "").lower().startswith("basic")
            hint = "; with Basic it is the password, not the user" * is_basic
            raise HttpError(401, f"the token is wrong{hint}", challenge)

    def hashed(self, catalog: Catalog, token: str) -> str:
        is_secret = templates.sole_name(token)
        return tokens.hashed(self.keys(catalog, [token])[0]) if is_secret else token

    def matching(self, catalog: Catalog, token: str, given: list[bytes]) -> list[bytes]:
        token = self.hashed(catalog, token)
        return [one for one in given if hmac.compare_digest(token, tokens.hashed(one))]

    def keys(self, catalog: Catalog, secrets: list[str]) -> list[bytes]:
        """Looks up `${name}` secrets. Raises a 503 if none has a value, so the sender retries."""
        variables = (catalog.variables[templates.sole_name(secret) or ""] for secret in secrets)
        values = [value.encode() for value in map(self._secrets.value, variables) if value]
        if not values:
            raise HttpError(503, "the secret that guards this address has no value")
        return values

    def storable(self, catalog: Catalog, request: Incoming) -> tuple[list[tuple[str, str]], str]:
        return request.storable(self._known_secrets(catalog), self._compared_values(catalog))

    def _known_secrets(self, catalog: Catalog) -> list[str]:
        """Returns all secrets as they would appear in a header. They are cached for a second."""
        if (now := (catalog.revision, int(time.monotonic()))) != self._known_at:
            values = {self._admin_token, *self._secrets.values(catalog.secrets)}
            self._known = [os.fsencode(value).decode("latin-1") for value in values]
            self._known_at = now
        return self._known

    def _compared_values(self, catalog: Catalog) -> set[str]:
        if catalog.revision != self._compared_at:
            self._compared_at = catalog.revision
            self._compared = {
                encoding.as_text(value)
                for flow in catalog.flows.values()
                for wanted in flow.definition.when.values()
                for value in (wanted if isinstance(wanted, list) else [wanted])
            }
        return self._compared
