"""Runs a rehearsal's steps, and stands in for those that would change another system."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from multidict import CIMultiDict, CIMultiDictProxy

from tidegate.bodies import charsets, encoding
from tidegate.context import Context
from tidegate.project import templates
from tidegate.project.definitions import Http
from tidegate.project.references import Reference
from tidegate.steps import learned_secrets
from tidegate.steps.errors import BadInput
from tidegate.steps.http import address_guard, http_reply, http_request
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.kinds import Kinds
from tidegate.steps.outline import OutlinedStep
from tidegate.steps.scope import Scope
from tidegate.steps.values import Value

if TYPE_CHECKING:
    from tidegate.steps.http.http_step import Client


class Request(NamedTuple):
    """What an HTTP step has sent, or would have."""

    step: str
    method: str
    url: str
    headers: CIMultiDict[str]
    body: bytes
    sent: bool

    def text(self) -> str:
        return charsets.decode(self.headers.get("Content-Type", ""), self.body)

    def json(self, **options: Any) -> Any:
        return json.loads(self.text(), **options)


class _NoReply(Reply):
    def json(self, **options: Any) -> Any:
        raise BadInput(
            "that request was not sent, so there is no reply to read; "
            "give its step a result to stand in for one"
        )


@dataclass
class Unanswered:
    steps: set[str] = field(default_factory=set)
    # These texts have stood in for parts of those steps' replies.
    made_up: set[str] = field(default_factory=set)

    def shapes(self, request: http_request.Request) -> bool:
        whole = "\n".join([unquote(str(request.url)), *request.headers.values()])
        return any(text in whole for text in self.made_up)


class RehearsalScope(Scope):
    """Fills in a part of a reply that never came by its own name, so that later steps go on."""

    def __init__(
        self, context: Context, values: Mapping[str, Value], unanswered: Unanswered
    ) -> None:
        super().__init__(context, values)
        self.unanswered = unanswered

    def _follow(self, name: str, reference: Reference) -> Any:
        if reference.step in self.unanswered.steps and reference.path[:1] not in ((), ("status",)):
            self.unanswered.made_up.add(f"<{name}>")
            return f"<{name}>"
        return super()._follow(name, reference)

    def holds(self, condition: str) -> bool:
        holds = super().holds(condition)
        if f"<{templates.sole_name(condition)}>" in self.unanswered.made_up:
            self._context.log(f"{condition} counts as true, since its request was not sent")
        return holds


@dataclass
class StandIns(Kinds):
    # These results take the place of the steps with these identities.
    results: Mapping[str, Any] = field(default_factory=dict)
    sends: bool = False
    on_request: Callable[[Request], None] = lambda _request: None
    client: "Client | None" = None

    def run(self, known: OutlinedStep, first_id: str, scope: Scope, context: Context) -> object:
        assert isinstance(scope, RehearsalScope)
        if http := known.step.http:
            key = known.idempotency_key(first_id, context.flow)
            return self._request(known.identity, http, key, scope, context)
        if known.identity in self.results:
            return self.result_of(known.identity)
        return super().run(known, first_id, scope, context)

    def result_of(self, step: str) -> Any:
        if isinstance(result := self.results.get(step), BaseException):
            raise result
        return result

    def _request(
        self, step: str, http: Http, key: str, scope: RehearsalScope, context: Context
    ) -> object:
        request = http_request.build(http, key, context, scope)
        address_guard.check_allowed(request.url.raw_host or "", http.allow_hosts)
        if request.credential:
            learned_secrets.note(request.credential)
        is_harmless = request.method in ("GET", "HEAD") and not scope.unanswered.shapes(request)
        sent = step not in self.results and (self.sends or is_harmless)
        url = str(request.url)
        self.on_request(Request(step, request.method, url, request.headers, request.body, sent))
        if sent:
            return self._send(http, key, scope, context)
        if step in self.results:
            reply = _reply(self.result_of(step))
            return http_reply.accepted(http, str(request), reply, context.log)
        scope.unanswered.steps.add(step)
        return _NoReply(200, CIMultiDictProxy(CIMultiDict()), b"")

    async def _send(self, http: Http, key: str, scope: Scope, context: Context) -> Reply:
        # aiohttp is slow to import, and most rehearsals send nothing.
        from tidegate.steps.http import http_step
        from tidegate.steps.http.connections import Connections
        from tidegate.steps.http.oauth import Tokens

        self.client = self.client or http_step.Client(Connections(os.environ), Tokens())
        return await http_step.run(http, key, context, scope, client=self.client)


def described(result: Any, *parts: str) -> dict[str, Any]:
    """Reads a table with `json` and some of these parts as a whole message, and else as a body."""
    is_whole = isinstance(result, dict) and "json" in result and result.keys() <= {"json", *parts}
    return result if is_whole else {"json": result}


def _reply(result: Any) -> Reply:
    whole = described(result, "status", "headers")
    headers = CIMultiDict({name: str(value) for name, value in whole.get("headers", {}).items()})
    headers.setdefault("Content-Type", "application/json")
    body = whole["json"]
    content = body if isinstance(body, bytes) else encoding.as_json(body).encode()
    return Reply(int(whole.get("status", 200)), CIMultiDictProxy(headers), content)
