"""Checks a delivery's signature before it is stored, and finds its handshake or its keys."""

import base64
import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import structlog

from tidegate.bodies.flow_responses import Response
from tidegate.model.events import AppliedWebhook
from tidegate.model.keys import hashed
from tidegate.project import labels
from tidegate.project.definitions import listed
from tidegate.project.secrets import MASK
from tidegate.project.selectors import Request, joined
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress import handshakes, signatures
from tidegate_gateway.ingress.signatures import Delivery

_CLIENT_STATE = re.compile(rb'"clientState"\s*:\s*"((?:[^"\\]++|\\.)*+)"')


class Findings(NamedTuple):
    handshake: Response | None = None
    dedupe_key: str | None = None
    # This holds the trigger's `key` and `key_tail`.
    order_key: tuple[int, str] = (0, "")
    # If the sender put a secret into the body, this masked copy is stored instead.
    redacted: bytes | None = None
    labels: dict[str, str] = {}


def is_needed(webhook: AppliedWebhook) -> bool:
    definition = webhook.definition
    return bool(definition.verify or definition.dedupe or definition.key or definition.labels)


def inspect(
    webhook: AppliedWebhook, request: Request, keys: list[bytes], delivery: Delivery, packed: bytes
) -> Findings:
    """`packed` is the body as it was sent, if that was compressed. Senders sign either."""
    definition, redacted = webhook.definition, None
    # The first of these that the delivery has in full is its id.
    ids = [listed(definition.dedupe)]
    if verify := definition.verify:
        key = signatures.matching_key(verify, keys, delivery._replace(body=request.body))
        if key is None and packed:
            key = signatures.matching_key(verify, keys, delivery._replace(body=packed))
        if key is None:
            raise HttpError(401, "the signature is wrong")
        if handshake := handshakes.signed(verify, key, request):
            return Findings(handshake)
        if verify.scheme == "graph":
            redacted = _mask_client_states(request.body)
        if definition.dedupe is None:
            ids = [(one,) for one in signatures.DEFAULT_DEDUPE.get(verify.scheme, ())]
    # With a part of its id missing, a delivery could be taken for another one and dropped.
    repeat = next(filter(all, (_parts(webhook, request, one) for one in ids)), None)
    order = joined(_parts(webhook, request, definition.key_selectors))
    return Findings(
        dedupe_key=_digest(f"{webhook.id}:{joined(repeat)}") if repeat else None,
        order_key=hashed(order) if order else (0, ""),
        redacted=redacted,
        labels=labels.read(definition.labels, request) if definition.labels else {},
    )


def _parts(webhook: AppliedWebhook, request: Request, texts: Sequence[str]) -> list[str | None]:
    return [_part(webhook, request, selector) for selector in texts]


def _part(webhook: AppliedWebhook, request: Request, selector: str) -> str | None:
    """Returns None for an unreadable key rather than refuse, as many senders never try again."""
    try:
        return request.key_part(selector)
    except ValueError as error:
        structlog.get_logger().warning(
            "key_unreadable", webhook=webhook.name, selector=selector, cause=str(error)
        )
        return None


def _digest(text: str) -> str:
    # The digest is cut short, as the broker keeps every key of the dedupe window in memory.
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return base64.b64encode(digest[:15]).decode()


def _mask_client_states(body: bytes) -> bytes:
    # `re.sub` would keep an object for each piece, which takes many times the body's size.
    redacted, end = bytearray(), 0
    for state in _CLIENT_STATE.finditer(body):
        redacted += body[end : state.start(1)] + MASK.encode()
        end = state.end(1)
    redacted += body[end:]
    return bytes(redacted)
