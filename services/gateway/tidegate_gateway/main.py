"""Puts the gateway together and serves it with granian."""

import asyncio
import logging
import resource

from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings
from granian.server.embed import Server

from tidegate import ports
from tidegate.apply import Applier
from tidegate.group_commit import ANSWER_SECONDS
from tidegate.secrets import Secrets
from tidegate.service import Service
from tidegate_gateway import app, asgi
from tidegate_gateway.access import Gate
from tidegate_gateway.api.backend import Gateway
from tidegate_gateway.backlog_history import BacklogHistory
from tidegate_gateway.broker_requests import BrokerRequests
from tidegate_gateway.event_feed import EventFeed
from tidegate_gateway.front import Front
from tidegate_gateway.hooks import Hooks
from tidegate_gateway.intake import Intake
from tidegate_gateway.projection.reader import Projection
from tidegate_gateway.refusals import Refusals
from tidegate_gateway.sign_outs import SignOuts
from tidegate_gateway.stalls import Stalls
from tidegate_gateway.url_triggers import UrlTriggers

MAX_CONNECTIONS = 10_000
# For a request's headers to arrive, from when the connection opens or the last answer ends.
IDLE_SECONDS = 20


def _front(service: Service) -> asgi.Application:
    admin_token, secrets = service.settings.admin_token(), Secrets(service.settings.project)
    intake, projection = Intake(service, secrets, admin_token), Projection(service)
    gateway = Gateway(
        service=service,
        projection=projection,
        applier=Applier(service.log, service.catalog, secrets),
        refusals=Refusals(service.log),
        intake=intake,
        gate=Gate(admin_token, intake, SignOuts(service.log)),
        events=EventFeed(service),
        secrets=secrets,
        backlog=BacklogHistory(projection),
    )
    hooks = Hooks(service, intake, gateway.refusals, projection)
    BrokerRequests(service, intake, hooks)
    for job in (
        projection.keep_writing,
        gateway.gate.sign_outs.follow,
        gateway.refusals.share_forever,
        gateway.backlog.sample_forever,
    ):
        service.when_ready(job)
    urls = UrlTriggers(service, intake, projection)
    front = Front(hooks, urls, app.create(gateway), gateway.gate, service.catalog)
    stalls = Stalls()
    service.spawn(stalls.watch())
    return lambda scope, receive, send: front(scope, stalls.paced(receive), send)


def _connections() -> int:
    """As many as the limit on open files allows, with a spooled body for each."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS + 256
    allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return (allowed - 256) // 2


async def work(service: Service) -> None:
    settings = service.settings
    # granian shares its port, so it would split the traffic with whoever has it already.
    address = ports.check_free(settings.host, settings.port)
    # Embedded, so that one process is the whole service and a kill leaves no worker on the port.
    server = Server(
        _front(service),
        address=address,
        port=settings.port,
        interface=Interfaces.ASGINL,
        # granian has no time limit while it waits to tell HTTP/1 from HTTP/2, nor for HTTP/2.
        http=HTTPModes.http1,
        http1_settings=HTTP1Settings(header_read_timeout=1000 * IDLE_SECONDS),
        websockets=False,
        backlog=4096,
        backpressure=_connections(),
        log_enabled=False,
    )
    logging.getLogger("_granian").setLevel(logging.ERROR)
    serving = asyncio.create_task(server.serve())
    stopping = asyncio.create_task(service.stopping.wait())
    await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
    if not service.stopping.is_set():
        raise RuntimeError("the HTTP server stopped") from serving.exception()
    server.stop()  # type: ignore[no-untyped-call]
    await asyncio.wait([serving], timeout=ANSWER_SECONDS + 0.5)
