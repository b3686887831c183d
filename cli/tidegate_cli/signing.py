"""Signs a delivery as each scheme's sender does, for `tidegate send`."""

import hashlib
import time
import uuid
from typing import NamedTuple

from tidegate.basics.errors import CannotStart
from tidegate.bodies import charsets, encoding, forms
from tidegate.project import variables
from tidegate.project.definitions import Verify
from tidegate.steps.errors import StepFailed
from tidegate.steps.http import signing
from tidegate_gateway.ingress.signatures import sign, twilio_fields


class Outgoing(NamedTuple):
    # Its names are in lower case.
    headers: dict[str, str]
    query: str
    body: bytes


def signed(verify: Verify, secret: str, url: str, delivery: Outgoing) -> Outgoing:
    """`url` is the webhook's public address. Headers that the delivery has already are kept."""
    if verify.scheme == "graph":
        return delivery._replace(body=_with_client_state(delivery.body, secret))
    if verify.scheme == "twilio":
        delivery, added = _twilio(secret.encode(), verify.url or url, delivery)
    else:
        added = _headers(verify, secret, delivery)
    return delivery._replace(headers=added | delivery.headers)


def _headers(verify: Verify, secret: str, delivery: Outgoing) -> dict[str, str]:
    key, body, now, fresh = secret.encode(), delivery.body, int(time.time()), str(uuid.uuid4())
    versioned = f"v0={sign(key, b'v0:%d:%s' % (now, body))}"
    match verify.scheme:
        case "github":
            return {"x-hub-signature-256": f"sha256={sign(key, body)}", "x-github-delivery": fresh}
        case "meta":
            return {"x-hub-signature-256": f"sha256={sign(key, body)}"}
        case "shopify":
            signature = sign(key, body, "base64")
            return {"x-shopify-hmac-sha256": signature, "x-shopify-webhook-id": fresh}
        case "woocommerce":
            return {"x-wc-webhook-signature": sign(key, body, "base64")}
        case "slack":
            return {"x-slack-signature": versioned, "x-slack-request-timestamp": str(now)}
        case "zoom":
            return {"x-zm-signature": versioned, "x-zm-request-timestamp": str(now)}
        case "stripe":
            return {"stripe-signature": f"t={now},v1={sign(key, b'%d.%s' % (now, body))}"}
        case "gitlab":
            return {"x-gitlab-token": secret, "idempotency-key": fresh}
        case "standard":
            try:
                return signing.headers([secret], delivery.headers.get("webhook-id", fresh), body)
            except StepFailed:
                raise CannotStart("the secret is not base64, as the scheme needs") from None
    signature = sign(key, body, verify.encoding, verify.algorithm)
    return {(verify.header or "").lower(): verify.prefix + signature}


def _twilio(key: bytes, url: str, delivery: Outgoing) -> tuple[Outgoing, dict[str, str]]:
    fields, query = "", delivery.query
    if forms.media_type(delivery.headers["content-type"]) == forms.URLENCODED:
        fields = twilio_fields(delivery.body)
    else:
        digest = f"bodySHA256={hashlib.sha256(delivery.body).hexdigest()}"
        query = f"{query}&{digest}" if query else digest
    text = (f"{url}?{query}" if query else url) + fields
    signature = sign(key, text.encode(errors="surrogateescape"), "base64", "sha1")
    return delivery._replace(query=query), {"x-twilio-signature": signature}


def _with_client_state(body: bytes, secret: str) -> bytes:
    """A body that is no list of notifications is taken for a single one."""
    try:
        given = variables.parse("json", charsets.decode("", body))
        whole = given if "value" in given else {"value": [given]}
        items = [item | {"clientState": secret} for item in whole["value"]]
    except (ValueError, TypeError):
        raise CannotStart('the scheme "graph" needs JSON like {"value": [{...}]}') from None
    return encoding.as_json(whole | {"value": items}).encode()
