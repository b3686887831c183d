"""Serves a trigger's page, and what it loads."""

from litestar import get
from litestar.params import FromPath

from tidegate.store.objects import Gone
from tidegate_gateway.api import triggers
from tidegate_gateway.api.backend import AnyRequest, Backend, access
from tidegate_gateway.console import payloads
from tidegate_gateway.console.rendering import Page, page
from tidegate_gateway.projection.snapshot import Snapshot


@get("/triggers/{trigger_id:str}")
async def trigger_page(gateway: Backend, request: AnyRequest, trigger_id: FromPath[str]) -> Page:
    trigger = await triggers.detail_of(gateway, access(request), trigger_id)

    def inactive(view: Snapshot) -> list[str]:
        stopped = (view.catalog.flows.get(run.flow) for run in trigger.runs if run.stopped)
        return [flow.name for flow in stopped if flow and view.why_inactive(flow)]

    return page(
        request,
        "trigger",
        trigger=trigger,
        inactive=gateway.projection.read(inactive),
        topics=gateway.service.catalog.current.topics,
    )


@get("/triggers/{trigger_id:str}/request")
async def request_fragment(
    gateway: Backend, request: AnyRequest, trigger_id: FromPath[str]
) -> Page:
    try:
        event = await triggers.payload_of(gateway, trigger_id)
        preview = await payloads.preview(gateway.service.log, event)
    except Gone:
        event, preview = None, None
    return page(request, "request", event=event, preview=preview)


handlers = [trigger_page, request_fragment]
