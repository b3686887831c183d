"""Identifies the caller by a token or by a console session."""

import contextlib
import hashlib
import hmac
import os
import re
import secrets

from tidegate.basics import wall_clock
from tidegate.model.catalog import Catalog
from tidegate.project.definitions import ADMIN, User
from tidegate_gateway.access.roles import Access, Role
from tidegate_gateway.access.sign_outs import SignOuts
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress.credentials import Credentials

SESSION_SECONDS = 12 * 3600
_AS_ADMIN = Access(Role.ADMIN, ADMIN, private=True)


def _as_user(name: str, user: User) -> Access:
    return Access(Role[user.role.upper()], name, user.payloads)


class Gate:
    def __init__(self, admin_token: str, credentials: Credentials, sign_outs: SignOuts) -> None:
        self._admin_token = os.fsencode(admin_token)
        self._credentials = credentials
        self.sign_outs = sign_outs
        # Cookies ignore the port, so two gateways on one host need different names.
        digest = hashlib.scrypt(self._admin_token, salt=b"cookie", n=1024, r=8, p=1)
        self.cookie = f"tidegate-{digest.hex()[:4]}"

    def by_token(self, catalog: Catalog, given: bytes) -> Access | None:
        if hmac.compare_digest(given := given.strip(), self._admin_token):
            return _AS_ADMIN

        def fits(token: str) -> bool:
            with contextlib.suppress(HttpError):
                return bool(self._credentials.matching(catalog, token, [given]))
            return False

        for name, reader in catalog.general.readers.items():
            if fits(reader.token):
                flows = None if reader.flows is None else frozenset(reader.flows)
                return Access(Role.READER, name, False, flows, topics=frozenset(reader.topics))
        users = catalog.general.users.items()
        return next((_as_user(name, user) for name, user in users if fits(user.token)), None)

    def new_session(self, catalog: Catalog, name: str) -> str:
        claim = f"{int(wall_clock.seconds()) + SESSION_SECONDS}.{secrets.token_hex(12)}.{name}"
        return f"{claim}.{self._seal(catalog, claim, name)}"

    def _seal(self, catalog: Catalog, claim: str, name: str) -> str | None:
        """All gateways accept a session until the admin token or its user's token changes."""
        if name == ADMIN:
            return self.sign("session", claim)
        with contextlib.suppress(HttpError, KeyError):
            token = self._credentials.hashed(catalog, catalog.general.users[name].token)
            return self.sign("session", f"{claim}:{token}")
        return None

    async def admit(
        self, catalog: Catalog, method: str, headers: dict[bytes, bytes]
    ) -> Access | None:
        """Returns None without valid credentials."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer":
            return self.by_token(catalog, token)
        pattern = rf"\b{self.cookie}=(([0-9]{{1,12}})\.([0-9a-f]+)\.([\w-]+))\.([0-9a-f]+)"
        if not (match := re.search(pattern, headers.get(b"cookie", b"").decode("latin-1"))):
            return None
        claim, ends, session, name, signature = match.groups()
        if (
            not hmac.compare_digest(signature, self._seal(catalog, claim, name) or "")
            or int(ends) < wall_clock.seconds()
            or await self.sign_outs.has(session)
        ):
            return None
        csrf = self.sign("csrf", claim)
        sent = headers.get(b"x-csrf-token", b"")
        if method not in ("GET", "HEAD") and not hmac.compare_digest(sent, csrf.encode()):
            raise HttpError(403, "the page's CSRF token is missing or wrong; reload the page")
        known = _AS_ADMIN if name == ADMIN else _as_user(name, catalog.general.users[name])
        return known._replace(session=session, csrf=csrf)

    def sign(self, purpose: str, claim: str) -> str:
        """Returns a signature that is equal on all gateways and takes the admin token to make."""
        return hmac.new(self._admin_token, f"{purpose}:{claim}".encode(), "sha256").hexdigest()
