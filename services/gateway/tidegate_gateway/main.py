"""Puts the gateway together and serves it with granian."""

import asyncio
import resource

from tidegate.basics.errors import CannotStart
from tidegate.project.secrets import Secrets
from tidegate.service import http_server
from tidegate.service.life_cycle import Service
from tidegate.store.apply import Applier
from tidegate.store.group_commit import ANSWER_SECONDS
from tidegate.store.open_pauses import OpenPauses
from tidegate_gateway import app
from tidegate_gateway.access.gate import Gate
from tidegate_gateway.access.sign_outs import SignOuts
from tidegate_gateway.api.backend import Gateway
from tidegate_gateway.feed.event_feed import EventFeed
from tidegate_gateway.front import Front
from tidegate_gateway.http import asgi
from tidegate_gateway.http.stalls import Stalls
from tidegate_gateway.ingress.broker_requests import BrokerRequests
from tidegate_gateway.ingress.credentials import Credentials
from tidegate_gateway.ingress.hooks import Hooks
from tidegate_gateway.ingress.intake import Intake
from tidegate_gateway.ingress.refusal_history import RefusalHistory
from tidegate_gateway.ingress.topic_events import TopicEvents
from tidegate_gateway.ingress.url_triggers import UrlTriggers
from tidegate_gateway.monitoring.backlog_history import BacklogHistory
from tidegate_gateway.projection.reader import Projection

MAX_CONNECTIONS = 10_000


def _front(service: Service) -> asgi.Application:
    admin_token, secrets = (
        service.settings.admin_token(),
        Secrets(service.settings.project, service.settings.env_file),
    )
    credentials = Credentials(secrets, admin_token)
    intake, projection = Intake(service, credentials), Projection(service)
    paused = OpenPauses(service.log, service.settings.folder("pauses"))
    gateway = Gateway(
        service=service,
        projection=projection,
        applier=Applier(service.log, service.catalog, secrets, paused),
        paused=paused,
        refusals=RefusalHistory(service.log),
        intake=intake,
        topics=TopicEvents(service),
        gate=Gate(admin_token, credentials, SignOuts(service.log)),
        events=EventFeed(service),
        secrets=secrets,
        backlog=BacklogHistory(projection),
    )
    hooks = Hooks(service, intake, gateway.refusals, projection)
    BrokerRequests(service, intake, hooks, gateway.topics)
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


def _max_connections() -> int:
    """Raises the open-file limit, and allows two files a connection: its socket and its body."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS + 256
    allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return (allowed - 256) // 2


def set_up(service: Service) -> None:
    settings = service.settings
    if settings.health_port == settings.port:
        raise CannotStart("--health-port must differ from --port, which has the health routes too")
    server = http_server.create(
        _front(service),
        settings.host,
        settings.port,
        "--port",
        _max_connections(),
        shared=settings.shares_port,
    )

    async def serve() -> None:
        if settings.shares_port:
            # Until this one can take deliveries, the others are to get them all.
            await service.catalog.loaded.wait()
        await server.serve()
        if not service.stopping.is_set():
            raise RuntimeError("the HTTP server stopped")

    serving = service.spawn(serve())

    @service.app.on_shutdown
    async def answer_open_requests() -> None:
        server.stop()  # type: ignore[no-untyped-call]
        await asyncio.wait([serving], timeout=ANSWER_SECONDS + 0.5)
