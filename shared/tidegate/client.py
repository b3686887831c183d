"""Provides a typed client for the admin API."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from tidegate import replies
from tidegate.bodies import encoding, forms
from tidegate.project import overrides
from tidegate.project.definitions import Project
from tidegate.replies import ApiError, Page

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
            # Without trust_env, httpx would ignore SSL_CERT_FILE unless it gets this context.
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
    ) -> replies.Applied:
        """Applies a project. `code` is the digest of the Python files that go with it."""
        flags = {"force": force, "discardWaiting": discard_waiting, "dryRun": dry_run, "code": code}
        body = msgspec.json.encode(project)
        return _decode(self._send("POST", "apply", params=flags, content=body), replies.Applied)

    def project(self) -> Project:
        return _decode(self._send("GET", "project"), Project)

    def doctor(self) -> list[replies.Finding]:
        return _decode(self._send("GET", "doctor"), Page[replies.Finding]).items

    def events(
        self,
        *,
        flow: str | None = None,
        types: Sequence[str] = (),
        topics: Sequence[str] = (),
        after: str | None = None,
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each CloudEvent with the position to resume after, and reconnects itself."""
        params, connected = (
            {"flow": flow, "type": ",".join(types), "topic": ",".join(topics)},
            False,
        )
        while True:
            try:
                headers = {"Last-Event-ID": after} if after else {}
                stream = self._http.stream("GET", "/api/events", params=params, headers=headers)
                with stream as reply:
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

    def flows(self) -> Iterator[replies.FlowStatus]:
        return self._pages(Page[replies.FlowStatus], "flows")

    def flow(self, name: str) -> replies.FlowStatus:
        return _decode(self._send("GET", "flows", name), replies.FlowStatus)

    def held(self, flow: str) -> Iterator[replies.HeldKey]:
        """Yields the flow's held keys, oldest first."""
        return self._pages(Page[replies.HeldKey], "flows", flow, "held")

    def state(self, flow: str, key: str | None = None) -> dict[str, Any]:
        """Returns `ctx.state` of this value of the flow's key, or else the shared one."""
        return _decode(
            self._send("GET", "flows", flow, "state", params={"key": key}), dict, Decimal
        )

    def set_state(
        self, flow: str, state: Mapping[str, Any], key: str | None = None
    ) -> dict[str, Any]:
        """Replaces it between two cycles of that key. An empty one removes it."""
        content = encoding.as_json(state).encode()
        reply = self._send("PUT", "flows", flow, "state", params={"key": key}, content=content)
        return _decode(reply, dict, Decimal)

    def activate(self, name: str) -> replies.FlowStatus:
        return _decode(self._send("POST", "flows", name, "activate"), replies.FlowStatus)

    def deactivate(self, name: str) -> replies.FlowStatus:
        return _decode(self._send("POST", "flows", name, "deactivate"), replies.FlowStatus)

    def start(
        self,
        flow: str,
        variables: Mapping[str, str | Path] | None = None,
        *,
        at: str | None = None,
        set_last_runtime: bool = False,
        idempotency_key: str | None = None,
    ) -> str:
        """Starts a flow and returns the trigger's id.

        A value is a file, or text that is read as the variable's type. Here and in other methods, a
        repeat with the same `idempotency_key` does nothing and gets the first reply.
        """
        fields: list[forms.Part] = [("at", at or ""), ("setLastRuntime", str(set_last_runtime))]
        for name, v in (variables or {}).items():
            part = forms.Upload(v.name, v.read_bytes()) if isinstance(v, Path) else v
            fields.append((overrides.PREFIX + name, part))
        content_type, body = forms.encode(fields)
        headers = {b"Content-Type": content_type.encode(), **_key_header(idempotency_key)}
        reply = self._send("POST", "flows", flow, "runs", content=body, headers=headers)
        return _decode(reply, replies.Started).trigger_id

    def backfill(
        self, flow: str, start: str, end: str, *, idempotency_key: str | None = None
    ) -> replies.Backfilled:
        times, headers = {"from": start, "to": end}, _key_header(idempotency_key)
        reply = self._send("POST", "flows", flow, "backfill", json=times, headers=headers)
        return _decode(reply, replies.Backfilled)

    def usage(self) -> replies.Usage:
        return _decode(self._send("GET", "usage"), replies.Usage)

    def webhooks(self) -> Iterator[replies.WebhookStatus]:
        return self._pages(Page[replies.WebhookStatus], "webhooks")

    def topics(self) -> Iterator[replies.TopicStatus]:
        return self._pages(Page[replies.TopicStatus], "topics")

    def emit(self, topic: str, body: object, id: str | None = None) -> str | None:
        """Adds an event and returns its trigger's id, or None if its `id` was added before."""
        content = encoding.as_json(body).encode()
        reply = self._send("POST", "topics", topic, content=content, headers=_key_header(id))
        return _decode(reply, replies.Added).trigger_id

    def triggers(self, **filters: str | None) -> Iterator[replies.TriggerStatus]:
        """Yields triggers, newest first, filtered by flow, webhook, status, since and until."""
        return self._pages(Page[replies.TriggerStatus], "triggers", **filters)

    def trigger(self, trigger_id: str, wait: float = 0) -> replies.TriggerDetail:
        """Fractions in the flow's `result` are Decimals, which keep their digits."""
        reply = self._send("GET", "triggers", trigger_id, params={"wait": wait})
        return _decode(reply, replies.TriggerDetail, Decimal)

    def retry(self, trigger_id: str, flow: str | None = None) -> replies.TriggerDetail:
        """Has a trigger tried now that is held or waits for a retry. It does not await the end."""
        reply = self._send("POST", "triggers", trigger_id, "retry", params={"flow": flow})
        return _decode(reply, replies.TriggerDetail, Decimal)

    def replay(self, *, idempotency_key: str | None = None, **selection: object) -> replies.Handled:
        """Replays the triggers chosen by `ids`, or by flow, webhook, status, since and until.

        `flows` limits the replay to those flows. `dry_run` only counts, and if its reply has a
        `question`, the replay needs `again=True`. A parked trigger goes on from its journal, unless
        `from_start=True` has every step done again, with new idempotency keys.
        """
        return self._select("replay", selection, idempotency_key)

    def discard(
        self, *, idempotency_key: str | None = None, **selection: object
    ) -> replies.Handled:
        """Selects as `replay` does. If a dry run has a `question`, it needs `flow` or `flows`."""
        return self._select("discard", selection, idempotency_key)

    def payload(self, trigger_id: str) -> bytes:
        return self._send("GET", "triggers", trigger_id, "payload")

    def runs(self, **filters: str | None) -> Iterator[replies.RunStatus]:
        """Yields runs, newest first, filtered by flow and status."""
        return self._pages(Page[replies.RunStatus], "runs", **filters)

    def run(self, run_id: str) -> replies.RunDetail:
        return _decode(self._send("GET", "runs", run_id), replies.RunDetail)

    def cancel(self, run_id: str, trigger_id: str | None = None) -> replies.RunDetail:
        """Raises if the run ends uncancelled. It stays RUNNING until a runner has answered."""
        only = {"triggerId": trigger_id}
        return _decode(self._send("POST", "runs", run_id, "cancel", params=only), replies.RunDetail)

    def _select(self, verb: str, selection: dict[str, object], key: str | None) -> replies.Handled:
        reply = self._send("POST", "triggers", verb, json=selection, headers=_key_header(key))
        return _decode(reply, replies.Handled)

    def _pages(self, kind: type[Page[T]], *route: str, **filters: str | None) -> Iterator[T]:
        params = {name: value for name, value in filters.items() if value is not None}
        while True:
            page = _decode(self._send("GET", *route, params=params), kind)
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
            detail = msgspec.json.decode(reply.content, type=replies.Problem).detail
        except msgspec.DecodeError:
            detail = f"{self.url} answered {reply.status_code}, and not as Tidegate does"
        return ApiError(reply.status_code, detail)


def _key_header(idempotency_key: str | None) -> dict[bytes, bytes]:
    return {b"Idempotency-Key": idempotency_key.encode()} if idempotency_key else {}


def _lines(reply: httpx.Response) -> Iterator[str]:
    """Replaces httpx's `iter_lines`, which also splits at the U+2028 and U+0085 within JSON."""
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.decode().removesuffix("\r") for line in lines)


def _decode(body: bytes, kind: type[T], fraction: Callable[[str], object] | None = None) -> T:
    """`fraction` reads those that lie in fields without a type, which are otherwise floats."""
    try:
        return msgspec.json.Decoder(kind, float_hook=fraction).decode(body)
    except msgspec.DecodeError as error:
        raise ApiError(0, f"the answer is not one of Tidegate's: {error}") from None
