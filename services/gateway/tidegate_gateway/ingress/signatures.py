"""Verifies each sender's signature scheme. The time and the secrets come in as arguments."""

import base64
import binascii
import hashlib
import hmac
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from tidegate.bodies import charsets, forms, json_documents
from tidegate.project.definitions import Scheme, Verify
from tidegate_gateway.http.problems import HttpError

TOLERANCE_SECONDS = 300
DEFAULT_DEDUPE: dict[Scheme, tuple[str, ...]] = {
    "github": ("header:x-github-delivery",),
    "stripe": ("json:id",),
    "shopify": ("header:x-shopify-webhook-id",),
    "slack": ("json:event_id",),
    "standard": ("header:webhook-id", "header:svix-id"),
    "gitlab": ("header:idempotency-key",),
    # WooCommerce is left out, because different deliveries in one second can share an id.
}


class Delivery(NamedTuple):
    headers: Mapping[str, str]
    body: bytes
    # This is the address that the sender called, with its query.
    url: str
    now: float

    def header(self, *names: str) -> str:
        for name in names:
            if value := self.headers.get(name):
                return value.strip()
        raise HttpError(401, f"the header {names[0]} is missing")

    def recent(self, timestamp: str) -> bytes:
        if not re.fullmatch(r"[0-9]{1,15}", timestamp):
            raise HttpError(401, "the signature's timestamp is missing or malformed")
        if abs(self.now - int(timestamp)) > TOLERANCE_SECONDS:
            detail = f"the signature's timestamp is more than {TOLERANCE_SECONDS} s off"
            raise HttpError(401, detail)
        return timestamp.encode()


def sign(key: bytes, text: bytes, encoding: str = "hex", algorithm: str = "sha256") -> str:
    digest = hmac.digest(key, text, algorithm)
    return digest.hex() if encoding == "hex" else base64.b64encode(digest).decode()


def _among(expected: str, given: Iterable[str]) -> bool:
    wanted = expected.encode()
    return any(hmac.compare_digest(wanted, one.encode(errors="replace")) for one in given)


def _hmac(verify: Verify, key: bytes, delivery: Delivery) -> bool:
    given = delivery.header((verify.header or "").lower())
    expected = verify.prefix + sign(key, delivery.body, verify.encoding, verify.algorithm)
    if verify.encoding == "hex":
        expected, given = expected.lower(), given.lower()
    return _among(expected, [given])


Check = Callable[[Verify, bytes, Delivery], bool]


def _like_hmac(**settings: str) -> Check:
    fixed = msgspec.convert({"scheme": "hmac", "secret": "", **settings}, Verify)
    return lambda _verify, key, delivery: _hmac(fixed, key, delivery)


def _versioned(signature: str, timestamp: str) -> Check:
    def check(_verify: Verify, key: bytes, delivery: Delivery) -> bool:
        given = delivery.header(signature)
        text = b"v0:%s:%s" % (delivery.recent(delivery.header(timestamp)), delivery.body)
        return _among(f"v0={sign(key, text)}", [given])

    return check


def _stripe(_verify: Verify, key: bytes, delivery: Delivery) -> bool:
    items = [item.strip().partition("=") for item in delivery.header("stripe-signature").split(",")]
    timestamp = delivery.recent(next((value for name, _, value in items if name == "t"), ""))
    given = (value for name, _, value in items if name == "v1")
    return _among(sign(key, b"%s.%s" % (timestamp, delivery.body)), given)


def _standard(_verify: Verify, key: bytes, delivery: Delivery) -> bool:
    given, identifier, timestamp = (
        delivery.header(f"webhook-{name}", f"svix-{name}")
        for name in ("signature", "id", "timestamp")
    )
    try:
        key = base64.b64decode(key.removeprefix(b"whsec_") + b"==")
    except binascii.Error:
        key = b""
    if not key:
        raise HttpError(503, "this webhook's secret is not base64, as the scheme needs")
    text = b".".join((identifier.encode("latin-1"), delivery.recent(timestamp), delivery.body))
    return _among(f"v1,{sign(key, text, 'base64')}", given.split())


def _gitlab(_verify: Verify, key: bytes, delivery: Delivery) -> bool:
    return hmac.compare_digest(key, delivery.header("x-gitlab-token").encode("latin-1"))


def twilio_fields(form: bytes) -> str:
    """Returns the text of a form that Twilio signs after the address."""
    pairs = set(forms.pairs(forms.decode(form, "utf-8")))
    return "".join(name + value for name, value in sorted(pairs))


def _twilio(_verify: Verify, key: bytes, delivery: Delivery) -> bool:
    given, url, fields = delivery.header("x-twilio-signature"), urlsplit(delivery.url), ""
    try:
        if digest := dict(forms.pairs(url.query)).get("bodySHA256"):
            if not _among(hashlib.sha256(delivery.body).hexdigest(), [digest]):
                return False
        elif forms.media_type(delivery.headers.get("content-type", "")) == forms.URLENCODED:
            fields = twilio_fields(delivery.body)
        elif delivery.body:
            # Twilio's signature would not cover this body, so it cannot be trusted.
            return False
    except forms.BadForm:
        return False
    # Twilio signs the address with or without its port, depending on the product.
    host = re.sub(r":\d+$", "", url.netloc)
    port = url.port or (443 if url.scheme == "https" else 80)
    texts = (url._replace(netloc=netloc).geturl() + fields for netloc in (host, f"{host}:{port}"))
    encoded = (text.encode(errors="surrogateescape") for text in texts)
    return any(_among(sign(key, text, "base64", "sha1"), [given]) for text in encoded)


@lru_cache(maxsize=64)
def _notifications(secrets: tuple[str, ...]) -> "msgspec.json.Decoder[Any]":
    """Checks while it decodes, and so stops at the first forged item, however many follow."""

    class Notification(msgspec.Struct, rename="camel", gc=False):
        client_state: str

        def __post_init__(self) -> None:
            if not _among(self.client_state, secrets):
                raise ValueError("the clientState is wrong")
            self.client_state = ""

    class Notifications(msgspec.Struct):
        value: list[Notification]

    return msgspec.json.Decoder(Notifications)


def _graph(keys: list[bytes], delivery: Delivery) -> bool:
    """During a rotation, one delivery can hold items of old and of new subscriptions."""
    decoder = _notifications(tuple(key.decode() for key in keys))
    try:
        return bool(decoder.decode(json_documents.mend(charsets.as_utf8("", delivery.body))).value)
    except (ValueError, RecursionError):
        return False


_HUB = _like_hmac(header="x-hub-signature-256", prefix="sha256=")
_CHECKS: dict[Scheme, Check] = {
    "github": _HUB,
    "meta": _HUB,
    "shopify": _like_hmac(header="x-shopify-hmac-sha256", encoding="base64"),
    "woocommerce": _like_hmac(header="x-wc-webhook-signature", encoding="base64"),
    "slack": _versioned("x-slack-signature", "x-slack-request-timestamp"),
    "zoom": _versioned("x-zm-signature", "x-zm-request-timestamp"),
    "stripe": _stripe,
    "standard": _standard,
    "gitlab": _gitlab,
    "twilio": _twilio,
    "hmac": _hmac,
}


def matching_key(verify: Verify, keys: list[bytes], delivery: Delivery) -> bytes | None:
    """Raises HttpError if the signature is missing, malformed or stale."""
    if verify.scheme != "graph":
        return next((key for key in keys if _CHECKS[verify.scheme](verify, key, delivery)), None)
    return keys[0] if _graph(keys, delivery) else None
