"""Serves the routes that give a webhook or a URL trigger a new token."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from litestar import Router, post
from litestar.params import FromPath
from msgspec.structs import replace

from tidegate.project import templates
from tidegate.project.definitions import Flow, Project, UrlTrigger, Webhook
from tidegate.replies import NewToken
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, named
from tidegate_gateway.api.flows import edit_flow
from tidegate_gateway.api.idempotency import Claim, Key, once
from tidegate_gateway.http.problems import HttpError

Address = TypeVar("Address", Webhook, UrlTrigger)


def _with_token(address: Address, token: str) -> Address:
    if not address.token:
        # A first token would lock out everyone who calls it today.
        raise HttpError(409, "this address is public or signed, and has no token to replace")
    if name := templates.sole_name(address.token):
        detail = f'this token is the secret "{name}"; change its value where it is kept'
        raise HttpError(409, detail)
    return replace(address, token=token)


async def _rotate(
    gateway: Gateway, request: AnyRequest, key: str | None, store: Callable[[str], Awaitable[None]]
) -> NewToken:
    """Derives the token from the claim, so a repeat gets the same one without it being stored."""

    def token(claim_id: str) -> str:
        return gateway.gate.sign("token", claim_id)[:40]

    async def work(claim: Claim) -> str:
        await store(token(claim.id))
        return claim.id

    return NewToken(token(await once(gateway, request, key, b"", str, work)))


@post("/webhooks/{name:str}/token", status_code=200, summary="Replace a webhook's token")
async def rotate_webhook(
    gateway: Backend, request: AnyRequest, name: FromPath[str], key: Key = None
) -> NewToken:
    def rotated(project: Project, token: str) -> Project:
        webhook = _with_token(named(project.webhooks, "webhook", name), token)
        return replace(project, webhooks=project.webhooks | {name: webhook})

    return await _rotate(
        gateway, request, key, lambda token: gateway.applier.edit(lambda p: rotated(p, token))
    )


@post("/flows/{name:str}/token", status_code=200, summary="Replace a URL trigger's token")
async def rotate_flow(
    gateway: Backend, request: AnyRequest, name: FromPath[str], key: Key = None
) -> NewToken:
    def rotated(flow: Flow, token: str) -> Flow:
        if flow.url_trigger is None:
            raise HttpError(409, "the flow has no URL trigger")
        return replace(flow, url_trigger=_with_token(flow.url_trigger, token))

    return await _rotate(
        gateway, request, key, lambda token: edit_flow(gateway, name, lambda f: rotated(f, token))
    )


router = Router("/", route_handlers=[rotate_webhook, rotate_flow], tags=["project"])
