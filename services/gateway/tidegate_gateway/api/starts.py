"""Serves the route that starts a flow by hand."""

import asyncio
import contextlib
import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import IO, Any, cast

import multipart
from litestar import Router, post
from litestar.openapi.spec import OpenAPIMediaType, OpenAPIType, Operation, RequestBody, Schema
from litestar.params import FromPath
from msgspec.structs import replace

from tidegate.basics import times
from tidegate.basics.errors import Fault, Invalid
from tidegate.basics.units import MIB
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow
from tidegate.project import overrides, variables
from tidegate.project.selectors import Request
from tidegate.replies import Started
from tidegate.store.errors import Duplicate
from tidegate_gateway.actions.replays import trigger_at
from tidegate_gateway.api import acts
from tidegate_gateway.api.backend import AnyRequest, Backend, named
from tidegate_gateway.api.idempotency import Claim, Key, once
from tidegate_gateway.http.incoming import Incoming

MAX_BODY = "256MiB"
_KEPT_HEADERS = ("content-type", "traceparent", "tracestate")


@dataclass
class _StartOperation(Operation):
    def __post_init__(self) -> None:
        fields: dict[str, Any] = {
            "variables": Schema(type=OpenAPIType.OBJECT),
            "at": Schema(type=OpenAPIType.STRING, description="ISO 8601"),
            "setLastRuntime": Schema(type=OpenAPIType.BOOLEAN),
        }
        body = OpenAPIMediaType(schema=Schema(type=OpenAPIType.OBJECT, properties=fields))
        self.request_body = RequestBody(
            {"application/json": body, "multipart/form-data": body},
            description="In multipart, every other part is a variable of that name.",
        )


def _options(catalog: Catalog, flow: AppliedFlow, request: Request) -> tuple[datetime | None, bool]:
    """Checks the request's variables, and returns its `at` and `setLastRuntime` options."""
    slots = overrides.slots(catalog.variables, flow.definition)
    overrides.find("manual", flow.definition, slots, request)
    given = overrides.start_request(request)[1]

    def option(name: str, parse: Any) -> Any:
        try:
            text = overrides.as_text(given.get(name, ""), request)
            return parse(text) if text else None
        except ValueError as error:
            raise Invalid([Fault(name, str(error))]) from None

    at = option("at", lambda text: times.parse(text, catalog.timezone))
    return at, bool(option("setLastRuntime", lambda text: variables.parse("boolean", text)))


def _digest(content_type: str, body: IO[bytes]) -> bytes:
    """Hashes the body without its multipart boundary, which differs in each repeat."""
    boundary = multipart.parse_options_header(content_type)[1].get("boundary", "").encode()
    digest = hashlib.sha256()
    body.seek(0)
    while line := body.readline(MIB):
        digest.update(line.replace(b"--" + boundary, b"--", 1))
    return digest.digest()


@post(
    "/{name:str}/runs",
    status_code=202,
    summary="Start a flow, even an inactive one",
    operation_class=_StartOperation,
)
async def start(
    gateway: Backend, request: AnyRequest, name: FromPath[str], key: Key = None
) -> Started:
    catalog, intake = await gateway.service.catalog.catch_up(), gateway.intake
    flow = named(catalog.flows, "flow", name)
    incoming = Incoming(cast(Any, request.scope), cast(Any, request.receive))
    event, body = await intake.receive(catalog, incoming, MAX_BODY, "manual")
    with contextlib.closing(body):
        headers = [header for header in event.headers if header[0] in _KEPT_HEADERS]
        event = replace(event, flow=name, headers=headers, query="")
        at, sets_last = await intake.inspect(event, body, lambda r: _options(catalog, flow, r))
        event = replace(event, actual_runtime=at, sets_last_runtime=sets_last)

        async def store(claim: Claim) -> Started:
            queue = subjects.manual_queue(flow.id)
            try:
                await intake.store(queue, event, body, key=key and claim.id)
            except Duplicate as repeat:
                first = await trigger_at(gateway.service.log, repeat.seq)
                return Started(first.trigger_id)
            acts.describe(request, flow=name, trigger_ids=[event.trigger_id])
            return Started(event.trigger_id)

        content = await asyncio.to_thread(_digest, event.content_type, body.open()) if key else b""
        # The answer to a repeat is no further act.
        acts.describe(request)
        return await once(gateway, request, key, content, Started, store)


router = Router("/flows", route_handlers=[start], tags=["flows"])
