"""Serves the routes that show and change a key's `ctx.state`. A runner does both."""

import asyncio
import time
from typing import Annotated, Any

from litestar import Response, Router, delete, get, put
from litestar.params import FromPath, QueryParameter

from tidegate.bodies import encoding
from tidegate.model import keys, subjects
from tidegate.model.state_requests import PATIENCE_SECONDS, StateAnswer, StateRequest
from tidegate.model.subjects import Lane
from tidegate.project import selectors
from tidegate.steps import state, values
from tidegate.steps.errors import BadInput, NotKept
from tidegate.store import signals
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, named
from tidegate_gateway.http.problems import HttpError

Key = Annotated[str | None, QueryParameter(description="The key's value; none for the shared one")]
# The lane of a runner that has died is free again by then.
_OWNER_SECONDS = 15


async def _ask(gateway: Gateway, name: str, value: str | None, new: bytes | None) -> bytes:
    catalog = await gateway.service.catalog.catch_up()
    flow = named(catalog.flows, "flow", name)
    source = catalog.webhook_of(flow)
    if value and not (source and source.definition.key):
        raise HttpError(
            400, f'key: flow "{name}" has no webhook or topic with a `key`, and so one state'
        )
    if value and source:
        try:
            value = selectors.typed_key(value, len(source.definition.key_selectors))
        except ValueError as error:
            raise HttpError(400, f"key: {error}") from None
    number = keys.hashed(value)[0] % source.definition.lanes if value and source else 0
    key = keys.of_value(value) if value else keys.NONE
    return await _from_a_runner(gateway, StateRequest(Lane(name, flow.id, number), key, new))


def _shown(answer: bytes) -> Response[Any]:
    try:
        shown = encoding.as_json(state.unpack(answer, {}))
    except BadInput as error:
        raise HttpError(409, str(error)) from None
    return Response(shown.encode(), media_type="application/json")


async def _from_a_runner(gateway: Gateway, request: StateRequest) -> bytes:
    owner, deadline = None, time.monotonic() + _OWNER_SECONDS
    while time.monotonic() < deadline:
        subject = f"{subjects.STATE}.{owner}" if owner else subjects.STATE
        answers = await signals.ask_all(
            gateway.service.log,
            subject,
            request,
            StateAnswer,
            lambda got: 0 if got else 2 * PATIENCE_SECONDS,
        )
        if answers and answers[0].state is not None:
            return answers[0].state
        if answers and answers[0].owner is None:
            raise HttpError(409, "a cycle of this key is in progress; try again once it has ended")
        if answers == []:
            raise HttpError(
                503, "the runner did not answer; read the state to see if it has changed"
            )
        if answers is None and owner is None:
            raise HttpError(503, "no runner is running, and only a runner reads and changes state")
        await asyncio.sleep(0.1 if owner else 0)
        owner = answers[0].owner if answers else None
    raise HttpError(503, "the flow's runner cannot be reached")


@get("/{name:str}/state", summary="A key's ctx.state")
async def get_state(
    gateway: Backend, name: FromPath[str], key: Key = None
) -> Response[dict[str, Any]]:
    return _shown(await _ask(gateway, name, key, None))


@put("/{name:str}/state", summary="Replace a key's ctx.state, between its cycles")
async def put_state(
    gateway: Backend, request: AnyRequest, name: FromPath[str], key: Key = None
) -> Response[dict[str, Any]]:
    catalog = await gateway.service.catalog.catch_up()
    flow = named(catalog.flows, "flow", name).definition
    hidden = values.secrets_in(values.pick(catalog.variables, flow, gateway.secrets))
    stored = await _ask(gateway, name, key, None)
    try:
        given = state.from_json((await request.body()).decode("utf-8-sig"), stored, hidden)
    except ValueError as error:
        raise HttpError(400, f"the body is not valid JSON: {error}") from None
    try:
        new = state.pack(given, hidden)
    except NotKept as error:
        raise HttpError(400, error.about("the state")) from None
    return _shown(await _ask(gateway, name, key, new))


@delete("/{name:str}/state", status_code=200, summary="Empty a key's ctx.state, between its cycles")
async def delete_state(
    gateway: Backend, name: FromPath[str], key: Key = None
) -> Response[dict[str, Any]]:
    return _shown(await _ask(gateway, name, key, b""))


router = Router("/flows", route_handlers=[get_state, put_state, delete_state], tags=["flows"])
