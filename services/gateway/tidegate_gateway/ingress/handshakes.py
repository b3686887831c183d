"""Answers the handshakes by which senders check an address. They start no run."""

import re
from collections.abc import Callable

from tidegate.bodies import flow_responses, forms
from tidegate.bodies.flow_responses import Response
from tidegate.project.definitions import Verify
from tidegate.project.selectors import Request
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress import signatures

MAX_ECHO = 2048
_SSL_CHECK = re.compile(rb"(?:\w+=[\w%.-]*&)*ssl_check=1(?:&|\s*\Z)")


def unsigned(
    verify: Verify, method: str, query: str, body: bytes, check_token: Callable[[str], None]
) -> Response | None:
    """Answers a handshake that has no signature. `body` is empty if large, as no handshake is."""
    if verify.scheme == "woocommerce" and re.fullmatch(rb"webhook_id=[0-9]{1,20}\s*", body):
        return flow_responses.build(200, {}, None)
    form = query.encode(errors="replace") if method == "GET" else body
    if verify.scheme == "slack" and _SSL_CHECK.match(form):
        return flow_responses.build(200, {}, None)
    if verify.scheme not in ("graph", "meta"):
        return None
    given = dict(forms.pairs(query))
    if verify.scheme == "graph" and method == "POST" and "validationToken" in given:
        return flow_responses.build(200, {}, _bounded(given["validationToken"]))
    if verify.scheme == "meta" and method == "GET" and given.get("hub.mode") == "subscribe":
        check_token(given.get("hub.verify_token", ""))
        return flow_responses.build(200, {}, _bounded(given.get("hub.challenge")))
    return None


def signed(verify: Verify, key: bytes, request: Request) -> Response | None:
    if verify.scheme == "slack" and request.text("json:type") == "url_verification":
        return flow_responses.build(200, {}, _bounded(request.text("json:challenge")))
    if verify.scheme == "zoom" and request.text("json:event") == "endpoint.url_validation":
        token = _bounded(request.text("json:payload.plainToken"))
        # A token with a colon could be a delivery's signed text, and we would sign a forgery.
        if ":" in token:
            raise HttpError(400, "the plainToken holds a colon")
        answer = {"plainToken": token, "encryptedToken": signatures.sign(key, token.encode())}
        return flow_responses.build(200, {}, answer)
    return None


def _bounded(text: str | None) -> str:
    if not text or len(text) > MAX_ECHO:
        raise HttpError(400, f"the handshake's challenge must have 1 to {MAX_ECHO} characters")
    return text
