"""Identifies the caller as the operator or a reader, and hides what readers may not see."""

import contextlib
import hashlib
import hmac
import os
import re
import secrets
import time
from collections.abc import Collection
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tidegate.basics.statuses import worst
from tidegate.model.catalog import Catalog
from tidegate.replies import FlowStatus, RunDetail, RunStatus, TriggerDetail, TriggerStatus
from tidegate_gateway.access.sign_outs import SignOuts
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress.credentials import Credentials

T = TypeVar("T", bound=TriggerStatus)
R = TypeVar("R", bound=RunStatus)

SESSION_SECONDS = 12 * 3600
_FOR_READERS = re.compile(r"/api/((flows|triggers|runs)(/[^/]+)?|events|openapi\.json)/?")
_FOR_READERS_OF_ALL = ("/api/usage", "/metrics")
# Readers get this in place of an error's text, because that text can quote a body.
WITHHELD = "failed; the message is for operators only"


def without_cause(text: str) -> str:
    """Cuts the quoted error off the end of a log line or of the reason why a flow stopped."""
    return re.sub(r"(?<= failed): .*", "", text, flags=re.DOTALL)


class Access(NamedTuple):
    admin: bool
    # The caller may see only these flows, or every flow if this is None.
    flows: frozenset[str] | None = None
    # These two are set only if the caller came with a console session.
    session: str = ""
    csrf: str = ""
    # A reader may follow only these topics.
    topics: frozenset[str] = frozenset()

    def sees(self, flow: str) -> bool:
        return self.flows is None or flow in self.flows

    def among(self, flow: str | None) -> Collection[str] | None:
        """Returns the visible flows that a search for `flow` covers. None stands for all."""
        return self.flows if flow is None else [flow] if self.sees(flow) else []

    def flow(self, status: FlowStatus) -> FlowStatus:
        if self.admin:
            return status
        reason = status.reason and without_cause(status.reason)
        return replace(status, definition=None, url=None, reason=reason)

    def run(self, status: R) -> R:
        if self.admin:
            return status
        status = replace(status, error=status.error and WITHHELD)
        if isinstance(status, RunDetail):
            status.triggers = [replace(c, error=c.error and WITHHELD) for c in status.triggers]
            status.log = [replace(line, message=without_cause(line.message)) for line in status.log]
        return status

    def trigger(self, status: T) -> T | None:
        if self.admin:
            return status
        runs = [
            replace(
                run,
                last_error=run.last_error and WITHHELD,
                # The brackets hold the reason why its flow stopped.
                waiting_for=run.waiting_for and run.waiting_for.partition(" (")[0],
            )
            for run in status.runs
            if self.sees(run.flow)
        ]
        if not runs:
            return status if self.flows is None else None
        status = replace(
            status,
            runs=runs,
            status=worst(run.status for run in runs),
            # The reason may come from a flow that this reader is not allowed to see.
            reason=status.reason if len(runs) == len(status.runs) else None,
            last_error=next((run.last_error for run in runs if run.last_error), None),
            waiting_for=next((run.waiting_for for run in runs if run.waiting_for), None),
        )
        if isinstance(status, TriggerDetail):
            status.result = status.first_result
        return status


class Gate:
    def __init__(self, admin_token: str, credentials: Credentials, sign_outs: SignOuts) -> None:
        self._admin_token = os.fsencode(admin_token)
        self._credentials = credentials
        self.sign_outs = sign_outs
        # Cookies ignore the port, so two gateways on one host need different names.
        digest = hashlib.scrypt(self._admin_token, salt=b"cookie", n=1024, r=8, p=1)
        self.cookie = f"tidegate-{digest.hex()[:4]}"

    def is_admin_token(self, given: bytes) -> bool:
        return hmac.compare_digest(given.strip(), self._admin_token)

    def new_session(self) -> str:
        """Signs a session with the admin token, so all gateways accept it until that changes."""
        claim = f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(12)}"
        return f"{claim}.{self.sign('session', claim)}"

    async def admit(
        self, catalog: Catalog, method: str, path: str, headers: dict[bytes, bytes]
    ) -> Access | None:
        """Returns None without valid credentials. Raises HttpError if they do not allow this."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            return await self._session(method, headers)
        if self.is_admin_token(token):
            return Access(admin=True)
        for reader in catalog.general.readers.values():
            with contextlib.suppress(HttpError):
                if self._credentials.matching(catalog, reader.token, [token.strip()]):
                    break
        else:
            return None
        reads_totals = reader.flows is None and path in _FOR_READERS_OF_ALL
        if method != "GET" or not (_FOR_READERS.fullmatch(path) or reads_totals):
            raise HttpError(403, "a reader's token reads status and events, and nothing else")
        flows = None if reader.flows is None else frozenset(reader.flows)
        return Access(admin=False, flows=flows, topics=frozenset(reader.topics))

    async def _session(self, method: str, headers: dict[bytes, bytes]) -> Access | None:
        session = rf"\b{self.cookie}=(([0-9]{{1,12}})\.([0-9a-f]+))\.([0-9a-f]+)"
        if not (match := re.search(session, headers.get(b"cookie", b"").decode("latin-1"))):
            return None
        claim, ends, session, signature = match.groups()
        if (
            not hmac.compare_digest(signature, self.sign("session", claim))
            or int(ends) < time.time()
            or await self.sign_outs.has(session)
        ):
            return None
        csrf = self.sign("csrf", claim)
        sent = headers.get(b"x-csrf-token", b"")
        if method not in ("GET", "HEAD") and not hmac.compare_digest(sent, csrf.encode()):
            raise HttpError(403, "the page's CSRF token is missing or wrong; reload the page")
        return Access(admin=True, session=session, csrf=csrf)

    def sign(self, purpose: str, claim: str) -> str:
        """Returns a signature that is equal on all gateways and takes the admin token to make."""
        return hmac.new(self._admin_token, f"{purpose}:{claim}".encode(), "sha256").hexdigest()
