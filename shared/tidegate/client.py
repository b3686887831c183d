"""A typed client for the admin API."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from tidegate.bodies import forms
from tidegate.project import overrides
from tidegate.project.definitions import Project
from tidegate.replies import (
    ApiError,
    Applied,
    Backfilled,
    Finding,
    FlowStatus,
    Handled,
    Page,
    Problem,
    RunDetail,
    RunStatus,
    Started,
    TriggerDetail,
    TriggerStatus,
    Usage,
    WebhookStatus,
)

__all__ = ["ApiError", "Client"]

T = TypeVar("T")

_TIMEOUT = 90


class Client:
    def __init__(self, url: str, token: str) -> None:
        self.url = url.rstrip("/")
        try:
            host = httpx.URL(self.url).host
        except httpx.InvalidURL as error:
            raise ApiError(0, f"{self.url} is not a gateway's address: {error}") from None
        self._http = httpx.Client(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {token}".encode()},
            timeout=_TIMEOUT,
            # A proxy from the environment must not see the token on its way to this machine.
            trust_env=host not in ("localhost", "127.0.0.1", "::1"),
            # That also turns off httpx's own reading of SSL_CERT_FILE.
            verify=httpx.create_ssl_context(),
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def apply(
        self,
        project: Project,
        *,
        force: bool = False,
        discard_waiting: bool = False,
        dry_run: bool = False,
        code: str | None = None,
    ) -> Applied:
        """`code` is the digest of the Python code that goes with the project."""
        flags = {"force": force, "discardWaiting": discard_waiting, "dryRun": dry_run, "code": code}
        body = msgspec.json.encode(project)
        return _decode(self._send("POST", "apply", params=flags, content=body), Applied)

    def project(self) -> Project:
        return _decode(self._send("GET", "project"), Project)

    def doctor(self) -> list[Finding]:
        return _decode(self._send("GET", "doctor"), Page[Finding]).items

    def events(
        self, *, flow: str | None = None, types: Sequence[str] = (), after: str | None = None
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each CloudEvent with the position to resume after. It reconnects by itself."""
        params, connected = {"flow": flow, "type": ",".join(types)}, False
        while True:
            try:
                headers = {"Last-Event-ID": after} if after else {}
                with self._http.stream(
                    "GET", "/api/events", params=params, headers=headers
                ) as reply:
                    if reply.status_code != 200:
                        reply.read()
                        raise self._refusal(reply)
                    connected = True
                    for line in _lines(reply):
                        name, _, value = line.partition(": ")
                        if name == "id":
                            position = value
                        elif name == "data":
                            yield position, msgspec.json.decode(value)
                        elif not line:
                            after = position
            except httpx.HTTPError as error:
                if not connected:
                    raise ApiError(0, f"no answer from {self.url}: {error}") from None
            except ApiError as error:
                if not connected or error.status < 500:
                    raise
            time.sleep(1)

    def flows(self) -> Iterator[FlowStatus]:
        return self._pages("flows", Page[FlowStatus])

    def flow(self, name: str) -> FlowStatus:
        return _decode(self._send("GET", "flows", name), FlowStatus)

    def activate(self, name: str) -> FlowStatus:
        return _decode(self._send("POST", "flows", name, "activate"), FlowStatus)

    def deactivate(self, name: str) -> FlowStatus:
        return _decode(self._send("POST", "flows", name, "deactivate"), FlowStatus)

    def start(
        self,
        flow: str,
        variables: Mapping[str, str | Path] | None = None,
        *,
        at: str | None = None,
        set_last_runtime: bool = False,
        idempotency_key: str | None = None,
    ) -> str:
        """Gives the trigger's id. Values are text, read as each variable's type, or files.

        Here and elsewhere, a repeat with the same `idempotency_key` only gets the first answer.
        """
        fields: list[forms.Part] = [("at", at or ""), ("setLastRuntime", str(set_last_runtime))]
        for name, value in (variables or {}).items():
            part = (
                forms.Upload(value.name, value.read_bytes()) if isinstance(value, Path) else value
            )
            fields.append((overrides.PREFIX + name, part))
        content_type, body = forms.encode(fields)
        headers = {b"Content-Type": content_type.encode(), **_keyed(idempotency_key)}
        reply = self._send("POST", "flows", flow, "runs", content=body, headers=headers)
        return _decode(reply, Started).trigger_id

    def backfill(
        self, flow: str, start: str, end: str, *, idempotency_key: str | None = None
    ) -> Backfilled:
        times, headers = {"from": start, "to": end}, _keyed(idempotency_key)
        reply = self._send("POST", "flows", flow, "backfill", json=times, headers=headers)
        return _decode(reply, Backfilled)

    def usage(self) -> Usage:
        return _decode(self._send("GET", "usage"), Usage)

    def webhooks(self) -> Iterator[WebhookStatus]:
        return self._pages("webhooks", Page[WebhookStatus])

    def triggers(self, **filters: str | None) -> Iterator[TriggerStatus]:
        """Newest first. The filters are flow, webhook, status, since and until."""
        return self._pages("triggers", Page[TriggerStatus], **filters)

    def trigger(self, trigger_id: str, wait: float = 0) -> TriggerDetail:
        reply = self._send("GET", "triggers", trigger_id, params={"wait": wait})
        return _decode(reply, TriggerDetail)

    def replay(self, *, idempotency_key: str | None = None, **selection: object) -> Handled:
        """By `ids`, or by flow, webhook, status, since and until, and for no flows but `flows`.

        `dry_run` only counts. If its answer has a `question`, the replay needs `again=True`.
        """
        return self._select("replay", selection, idempotency_key)

    def discard(self, *, idempotency_key: str | None = None, **selection: object) -> Handled:
        """Selects as `replay` does. If a dry run has a `question`, it needs `flow` or `flows`."""
        return self._select("discard", selection, idempotency_key)

    def payload(self, trigger_id: str) -> bytes:
        return self._send("GET", "triggers", trigger_id, "payload")

    def runs(self, **filters: str | None) -> Iterator[RunStatus]:
        """Newest first. The filters are flow and status."""
        return self._pages("runs", Page[RunStatus], **filters)

    def run(self, run_id: str) -> RunDetail:
        return _decode(self._send("GET", "runs", run_id), RunDetail)

    def cancel(self, run_id: str, trigger_id: str | None = None) -> RunDetail:
        """Raises if it ends otherwise. The run is still RUNNING if no runner has answered yet."""
        only = {"triggerId": trigger_id}
        return _decode(self._send("POST", "runs", run_id, "cancel", params=only), RunDetail)

    def _select(self, verb: str, selection: dict[str, object], key: str | None) -> Handled:
        reply = self._send("POST", "triggers", verb, json=selection, headers=_keyed(key))
        return _decode(reply, Handled)

    def _pages(self, route: str, kind: type[Page[T]], **filters: str | None) -> Iterator[T]:
        params = {name: value for name, value in filters.items() if value is not None}
        while True:
            page = _decode(self._send("GET", route, params=params), kind)
            yield from page.items
            if page.next is None:
                return
            params["cursor"] = page.next

    def _send(self, method: str, *route: str, **options: Any) -> bytes:
        path = "/api/" + "/".join(quote(part, safe="") for part in route)
        try:
            reply = self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise ApiError(0, f"no answer from {self.url}: {error}") from None
        if reply.is_success:
            return reply.content
        raise self._refusal(reply)

    def _refusal(self, reply: httpx.Response) -> ApiError:
        try:
            detail = msgspec.json.decode(reply.content, type=Problem).detail
        except msgspec.DecodeError:
            detail = f"{self.url} answered {reply.status_code}, and not as Tidegate does"
        return ApiError(reply.status_code, detail)


def _keyed(idempotency_key: str | None) -> dict[bytes, bytes]:
    return {b"Idempotency-Key": idempotency_key.encode()} if idempotency_key else {}


def _lines(reply: httpx.Response) -> Iterator[str]:
    """httpx's own also splits at U+2028 and U+0085, which JSON leaves as they are."""
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.decode().removesuffix("\r") for line in lines)


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise ApiError(0, f"the answer is not one of Tidegate's: {error}") from None
