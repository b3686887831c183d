"""Lists the methods of both clients. Each only describes its call, and the client sends it."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from tidegate import replies
from tidegate.bodies import encoding, forms
from tidegate.client.calls import Call, Feed, Listing, decode, request_to
from tidegate.client.twins import call_method, feed_method, list_method
from tidegate.project import overrides
from tidegate.project.definitions import Project
from tidegate.replies import Page


class Methods:
    @feed_method
    def events(
        self,
        *,
        flow: str | None = None,
        types: Sequence[str] = (),
        topics: Sequence[str] = (),
        after: str | int | None = None,
    ) -> Feed:
        """Yields each CloudEvent with the position to resume after, and reconnects itself."""
        kinds, names = (one if isinstance(one, str) else ",".join(one) for one in (types, topics))
        position = None if after is None else str(after)
        return Feed({"flow": flow, "type": kinds, "topic": names}, position)

    @call_method
    def apply(
        self,
        project: Project,
        *,
        force: bool = False,
        discard_waiting: bool = False,
        dry_run: bool = False,
        code: str | None = None,
    ) -> Call[replies.Applied]:
        """Applies a project. `code` is the digest of the Python files that go with it."""
        flags = {"force": force, "discardWaiting": discard_waiting, "dryRun": dry_run, "code": code}
        body = msgspec.json.encode(project)
        return Call.of(request_to("POST", "apply", params=flags, content=body), replies.Applied)

    @call_method
    def project(self) -> Call[Project]:
        return Call.of(request_to("GET", "project"), Project)

    @call_method
    def doctor(self) -> Call[list[replies.Finding]]:
        return Call(request_to("GET", "doctor"), lambda b: decode(b, Page[replies.Finding]).items)

    @list_method
    def flows(self) -> Listing[replies.FlowStatus]:
        return Listing.of(Page[replies.FlowStatus], "flows")

    @call_method
    def flow(self, name: str) -> Call[replies.FlowStatus]:
        return Call.of(request_to("GET", "flows", name), replies.FlowStatus)

    @list_method
    def held(self, flow: str) -> Listing[replies.HeldKey]:
        """Yields the flow's held keys, oldest first."""
        return Listing.of(Page[replies.HeldKey], "flows", flow, "held")

    @call_method
    def state(self, flow: str, key: str | None = None) -> Call[dict[str, Any]]:
        """Returns `ctx.state` of this value of the flow's key, or else the shared one."""
        return Call.of(
            request_to("GET", "flows", flow, "state", params={"key": key}), dict, Decimal
        )

    @call_method
    def set_state(
        self, flow: str, state: Mapping[str, Any], key: str | None = None
    ) -> Call[dict[str, Any]]:
        """Replaces it between two cycles of that key. An empty one removes it."""
        content = encoding.as_json(state).encode()
        request = request_to("PUT", "flows", flow, "state", params={"key": key}, content=content)
        return Call.of(request, dict, Decimal)

    @call_method
    def activate(self, name: str) -> Call[replies.FlowStatus]:
        return Call.of(request_to("POST", "flows", name, "activate"), replies.FlowStatus)

    @call_method
    def deactivate(self, name: str) -> Call[replies.FlowStatus]:
        return Call.of(request_to("POST", "flows", name, "deactivate"), replies.FlowStatus)

    @call_method
    def start(
        self,
        flow: str,
        variables: Mapping[str, str | Path | forms.Upload] | None = None,
        *,
        at: str | None = None,
        set_last_runtime: bool = False,
        idempotency_key: str | None = None,
    ) -> Call[str]:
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
        request = request_to("POST", "flows", flow, "runs", content=body, headers=headers)
        return Call(request, lambda body: decode(body, replies.Started).trigger_id)

    @call_method
    def backfill(
        self, flow: str, start: str, end: str, *, idempotency_key: str | None = None
    ) -> Call[replies.Backfilled]:
        times, headers = {"from": start, "to": end}, _key_header(idempotency_key)
        request = request_to("POST", "flows", flow, "backfill", json=times, headers=headers)
        return Call.of(request, replies.Backfilled)

    @call_method
    def usage(self) -> Call[replies.Usage]:
        return Call.of(request_to("GET", "usage"), replies.Usage)

    @list_method
    def webhooks(self) -> Listing[replies.WebhookStatus]:
        return Listing.of(Page[replies.WebhookStatus], "webhooks")

    @call_method
    def webhook(self, name: str) -> Call[replies.WebhookStatus]:
        return Call.of(request_to("GET", "webhooks", name), replies.WebhookStatus)

    @list_method
    def topics(self) -> Listing[replies.TopicStatus]:
        return Listing.of(Page[replies.TopicStatus], "topics")

    @call_method
    def emit(self, topic: str, body: object, id: str | None = None) -> Call[str | None]:
        """Adds an event and returns its trigger's id, or None if its `id` was added before."""
        content = encoding.as_json(body).encode()
        request = request_to("POST", "topics", topic, content=content, headers=_key_header(id))
        return Call(request, lambda body: decode(body, replies.Added).trigger_id)

    @list_method
    def triggers(self, /, **filters: object) -> Listing[replies.TriggerStatus]:
        """Yields triggers, newest first.

        The filter has flow, webhook, topic, status, parked, held, since, until, label, q and cause.
        """
        return Listing.of(Page[replies.TriggerStatus], "triggers", **filters)

    @list_method
    def failures(self, flow: str | None = None) -> Listing[replies.Cause]:
        return Listing.of(Page[replies.Cause], "failures", flow=flow)

    @list_method
    def acts(self, by: str | None = None, flow: str | None = None) -> Listing[replies.Act]:
        return Listing.of(Page[replies.Act], "acts", by=by, flow=flow)

    @call_method
    def trigger(self, trigger_id: str, wait: float = 0) -> Call[replies.TriggerDetail]:
        """Fractions in the flow's `result` are Decimals, which keep their digits."""
        request = request_to("GET", "triggers", trigger_id, params={"wait": wait})
        return Call.of(request, replies.TriggerDetail, Decimal)

    @call_method
    def retry(self, trigger_id: str, flow: str | None = None) -> Call[replies.TriggerDetail]:
        """Has a trigger tried now that is held or waits for a retry. It does not await the end."""
        request = request_to("POST", "triggers", trigger_id, "retry", params={"flow": flow})
        return Call.of(request, replies.TriggerDetail, Decimal)

    @call_method
    def replay(
        self, /, *, idempotency_key: str | None = None, **selection: object
    ) -> Call[replies.Handled]:
        """Replays the triggers chosen by `ids`, or by the filter that `triggers` takes.

        `flows` limits the replay to those flows. `dry_run` only counts, and if its reply has a
        `question`, the replay needs `again=True`. A parked trigger goes on from its journal, unless
        `from_start=True` has every step done again, with new idempotency keys.
        """
        return _select("replay", selection, idempotency_key)

    @call_method
    def discard(
        self, /, *, idempotency_key: str | None = None, **selection: object
    ) -> Call[replies.Handled]:
        """Selects as `replay` does. If a dry run has a `question`, it needs `flow` or `flows`."""
        return _select("discard", selection, idempotency_key)

    @call_method
    def retry_many(
        self, /, *, idempotency_key: str | None = None, **selection: object
    ) -> Call[replies.Handled]:
        """Selects as `replay` does, and has those tried now that are held or wait for a retry."""
        return _select("retry", selection, idempotency_key)

    @call_method
    def erase(
        self, /, *, idempotency_key: str | None = None, **selection: object
    ) -> Call[replies.Handled]:
        """Selects as `replay` does. It cannot be undone, so count first with `dry_run`."""
        return _select("erase", selection, idempotency_key)

    @call_method
    def payload(self, trigger_id: str) -> Call[bytes]:
        return Call(request_to("GET", "triggers", trigger_id, "payload"), bytes)

    @call_method
    def request(self, trigger_id: str) -> Call[replies.StoredRequest]:
        return Call.of(request_to("GET", "triggers", trigger_id, "request"), replies.StoredRequest)

    @list_method
    def runs(self, /, **filters: str | None) -> Listing[replies.RunStatus]:
        """Yields runs, newest first, filtered by flow and status."""
        return Listing.of(Page[replies.RunStatus], "runs", **filters)

    @call_method
    def run(self, run_id: str) -> Call[replies.RunDetail]:
        return Call.of(request_to("GET", "runs", run_id), replies.RunDetail)

    @call_method
    def cancel(self, run_id: str, trigger_id: str | None = None) -> Call[replies.RunDetail]:
        """Raises if the run ends uncancelled. It stays RUNNING until a runner has answered."""
        only = {"triggerId": trigger_id}
        return Call.of(request_to("POST", "runs", run_id, "cancel", params=only), replies.RunDetail)


def _select(verb: str, selection: dict[str, object], key: str | None) -> Call[replies.Handled]:
    request = request_to("POST", "triggers", verb, json=selection, headers=_key_header(key))
    # A search for text and an erasure can each take over a minute.
    request["timeout"] = 300
    return Call.of(request, replies.Handled)


def _key_header(idempotency_key: str | None) -> dict[bytes, bytes]:
    return {b"Idempotency-Key": idempotency_key.encode()} if idempotency_key else {}
