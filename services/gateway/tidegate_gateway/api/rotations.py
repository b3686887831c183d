"""Routes that give an address a new token."""

import secrets
from typing import TypeVar

from litestar import Router, post
from litestar.params import FromPath
from msgspec.structs import replace

from tidegate import templates
from tidegate.definitions import Flow, Project, UrlTrigger, Webhook
from tidegate.replies import NewToken
from tidegate_gateway.api.backend import Backend, named
from tidegate_gateway.api.flows import edit_flow
from tidegate_gateway.problems import Refuse

Address = TypeVar("Address", Webhook, UrlTrigger)


def _with(address: Address, token: str) -> Address:
    if not address.token:
        # A first token would lock out everyone who calls it today.
        raise Refuse(409, "this address is public or signed, and has no token to replace")
    if name := templates.sole_name(address.token):
        raise Refuse(409, f'this token is the secret "{name}"; change its value where it is kept')
    return replace(address, token=token)


@post("/webhooks/{name:str}/token", status_code=200, summary="Replace a webhook's token")
async def rotate_webhook(gateway: Backend, name: FromPath[str]) -> NewToken:
    token = secrets.token_hex(20)

    def rotated(project: Project) -> Project:
        webhook = _with(named(project.webhooks, "webhook", name), token)
        return replace(project, webhooks=project.webhooks | {name: webhook})

    await gateway.applier.edit(rotated)
    return NewToken(token)


@post("/flows/{name:str}/token", status_code=200, summary="Replace a URL trigger's token")
async def rotate_flow(gateway: Backend, name: FromPath[str]) -> NewToken:
    token = secrets.token_hex(20)

    def rotated(flow: Flow) -> Flow:
        if flow.url_trigger is None:
            raise Refuse(409, "the flow has no URL trigger")
        return replace(flow, url_trigger=_with(flow.url_trigger, token))

    await edit_flow(gateway, name, rotated)
    return NewToken(token)


router = Router("/", route_handlers=[rotate_webhook, rotate_flow], tags=["project"])
