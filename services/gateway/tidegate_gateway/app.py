"""Builds the Litestar application with its health routes, and turns errors into problem details."""

import sqlite3
from functools import partial
from importlib.metadata import version
from typing import Any

from litestar import Litestar, Response, Router, get
from litestar.di import Provide
from litestar.exceptions import HTTPException, ValidationException
from litestar.openapi import OpenAPIConfig, ResponseSpec
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme

from tidegate.basics.errors import Invalid
from tidegate.basics.units import KIB, MIB
from tidegate.model.changes import NeedsConsent
from tidegate.replies import Problem
from tidegate.service import write_errors
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.objects import Gone
from tidegate_gateway.api import (
    acts,
    doctor,
    events,
    flows,
    metrics,
    project,
    rotations,
    runs,
    schedules,
    selections,
    starts,
    states,
    topics,
    triggers,
    webhooks,
)
from tidegate_gateway.api.backend import BODY_SCHEMAS, AnyRequest, Backend, Gateway
from tidegate_gateway.console import pages, rendering, sign_in
from tidegate_gateway.http import problems
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection.reader import Behind

MAX_REQUEST = 64 * MIB
_ROOM_FOR_A_TRIGGER = 128 * KIB
_PROBLEM = ResponseSpec(Problem, media_type=problems.MEDIA_TYPE, generate_examples=False)


@get("/healthz", summary="The process is alive", tags=["health"])
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@get("/readyz", summary="Triggers can be stored and the definitions are loaded", tags=["health"])
async def readyz(gateway: Backend) -> dict[str, str]:
    service, troubles = gateway.service, gateway.service.connection.troubles.current()
    for trouble in troubles:
        if trouble.what == write_errors.CANNOT_WRITE:
            raise HttpError(503, str(trouble))
    if service.stopping.is_set() or not service.catalog.loaded.is_set():
        raise HttpError(503, "the gateway is starting or stopping")
    info = await service.log.info(streams.TRIGGERS)
    if 0 < info.config.max_bytes < info.state.bytes + _ROOM_FOR_A_TRIGGER:
        raise HttpError(503, "the store is full")
    if service.connection.is_cut_off:
        raise HttpError(503, "the broker's node has lost the rest of its cluster")
    # This is still a 200: a proxy that dropped this gateway would lose deliveries it can store.
    held_up = sorted({trouble.what for trouble in troubles if trouble.holds_triggers})
    return {"status": "ok"} | ({"heldUp": "; ".join(held_up)} if held_up else {})


def _as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case Invalid():
            return HttpError.invalid(error)
        case NeedsConsent():
            return HttpError(409, str(error))
        case Gone():
            return HttpError(410, str(error))
        case Unavailable() | Behind() | sqlite3.DatabaseError():
            return HttpError(503, str(error))
        case ValidationException(extra=list(faults)):
            # Litestar's own detail repeats the query, which may hold a token.
            return HttpError(400, "; ".join(f"{f.get('key')}: {f.get('message')}" for f in faults))
        case HTTPException(status_code=status) if status < 500:
            return HttpError(status, error.detail, error.headers)
    return problems.unexpected(error)


def _problem(request: AnyRequest, error: Exception) -> Response[Any]:
    refusal = _as_http_error(error)
    if "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/api"):
        return rendering.page(request, "error", refusal.status, detail=refusal.detail)
    return Response(
        refusal.body,
        status_code=refusal.status,
        media_type=problems.MEDIA_TYPE,
        headers=refusal.headers,
    )


def create(gateway: Gateway) -> Litestar:
    parts = (
        flows,
        starts,
        schedules,
        webhooks,
        topics,
        states,
        triggers,
        selections,
        runs,
        project,
        rotations,
        events,
        doctor,
        acts,
    )
    api = Router("/api", route_handlers=[p.router for p in parts], security=[{"admin": []}])
    app = Litestar(
        [api, healthz, readyz, metrics.scrape, pages.router, sign_in.router],
        dependencies={"gateway": Provide(lambda: gateway, sync_to_thread=False)},
        guards=[acts.guard],
        before_send=[partial(acts.record, gateway.service.log)],
        exception_handlers={Exception: _problem},
        logging_config=None,
        request_max_body_size=MAX_REQUEST,
        response_headers={"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"},
        openapi_config=OpenAPIConfig(
            title="Tidegate",
            version=version("tidegate"),
            # Litestar's own router answers every unknown path below it with an HTML page.
            path="/api/openapi.json",
            render_plugins=[JsonRenderPlugin(path="/")],
            components=Components(
                security_schemes={"admin": SecurityScheme(type="http", scheme="bearer")}
            ),
        ),
    )
    for route in app.routes:
        for handler in getattr(route, "route_handlers", ()):
            handler.responses = dict.fromkeys((400, 401, 403, 404, 409, 410, 503), _PROBLEM)
    components = app.openapi_schema.components
    components.schemas = BODY_SCHEMAS | components.schemas
    return app
