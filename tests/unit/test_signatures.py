"""Published vectors, and signatures made by the senders' own SDKs."""

import hashlib
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
import standardwebhooks
import stripe
from hypothesis import given
from hypothesis import strategies as st
from slack_sdk.signature import SignatureVerifier
from twilio.request_validator import RequestValidator

from tidegate.project.definitions import Scheme, Verify
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress.signatures import Delivery, matching_key

NOW = 1731705121
KEY, BODY = "whsec_plJ3nmyCDGBKInavdOK15jsl", '{"event_type":"ping","data":{"success":true}}'
FORM = {"content-type": "application/x-www-form-urlencoded"}


def accepted(scheme, headers, body=BODY, key=KEY, url="", now=NOW, **settings):
    """With an old secret before the right one, as during a rotation."""
    delivery = Delivery({k.lower(): v for k, v in headers.items()}, body.encode(), url, now)
    try:
        return bool(matching_key(Verify(scheme, "", **settings), [b"b2xk", key.encode()], delivery))
    except HttpError as refusal:
        assert refusal.status == 401
        return False


def test_githubs_vector():
    digest = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    signed = {"body": "Hello, World!", "key": "It's a Secret to Everybody"}
    for scheme in ("github", "meta"):
        assert accepted(scheme, {"X-Hub-Signature-256": f"sha256={digest}"}, **signed)
    assert accepted("hmac", {"X-Sig": f"v={digest.upper()}"}, header="X-Sig", prefix="v=", **signed)
    in_base64 = "dXEH6g6yUJ/CESIczphLijdXC211hsIsRvQ3nIsEPhc="
    assert accepted("shopify", {"X-Shopify-Hmac-SHA256": in_base64}, **signed)
    assert accepted("woocommerce", {"X-WC-Webhook-Signature": in_base64}, **signed)
    assert not accepted("shopify", {"X-Shopify-Hmac-SHA256": in_base64.lower()}, **signed)


@pytest.mark.parametrize("prefix", ["svix", "webhook"])
def test_svixs_vector(prefix):
    signature = "v2,other v1,rAvfW3dJ/X/qxhsaXPOyyCGmRKsaKWcsNccKXlIktD0="
    headers = {"id": "msg_loFOjxBNrRLzqYUf", "timestamp": str(NOW), "signature": signature}
    assert accepted("standard", {f"{prefix}-{name}": value for name, value in headers.items()})


def test_twilios_vector_and_sdk():
    fields = {"CallSid": "CA1234567890ABCDE", "Caller": "+14158675309", "Digits": "1234"}
    fields |= {"To": "+18005551212", "From": "+14158675309"}
    url = "https://mycompany.com/myapp.php?foo=1&bar=2"
    headers = FORM | {"X-Twilio-Signature": "RSOYDt4T1cUTdK1PDd93/VVr8B8="}
    assert accepted("twilio", headers, urlencode(fields), "12345", url)
    assert not accepted("twilio", headers, urlencode(fields), "12345", url + "3")

    sign = RequestValidator(KEY).compute_signature
    fields = {"Body": "Grüße & mehr", "Empty": ""}
    with_port = FORM | {"X-Twilio-Signature": sign(url.replace(".com", ".com:443"), fields)}
    assert accepted("twilio", with_port, urlencode(fields), url=url)
    hashed = f"{url}&bodySHA256={hashlib.sha256(BODY.encode()).hexdigest()}"
    assert accepted("twilio", {"X-Twilio-Signature": sign(hashed, {})}, url=hashed)
    assert not accepted("twilio", {"X-Twilio-Signature": sign(hashed, {})}, "{}", url=hashed)
    assert not accepted("twilio", {"X-Twilio-Signature": sign(url, {})}, url=url)


def _versioned(signature, timestamp):
    made = SignatureVerifier(KEY).generate_signature(timestamp=str(NOW), body=BODY)
    return {signature: made, timestamp: str(NOW)}


TIMED = {
    "stripe": {
        "Stripe-Signature": f"t={NOW},v1=00,v1="
        + stripe.WebhookSignature._compute_signature(f"{NOW}.{BODY}", KEY)
    },
    "slack": _versioned("X-Slack-Signature", "X-Slack-Request-Timestamp"),
    # Zoom has no Python SDK for this, and signs as Slack does.
    "zoom": _versioned("x-zm-signature", "x-zm-request-timestamp"),
    "standard": {
        "webhook-id": "m",
        "webhook-timestamp": str(NOW),
        "webhook-signature": standardwebhooks.Webhook(KEY).sign(
            "m", datetime.fromtimestamp(NOW, UTC), BODY
        ),
    },
}


@pytest.mark.parametrize("scheme", TIMED)
def test_an_sdks_signature_holds_for_its_body_and_300_seconds(scheme):
    results = [accepted(scheme, TIMED[scheme], now=NOW + off) for off in (-301, -300, 300, 301)]
    assert results == [False, True, True, False]
    assert not accepted(scheme, TIMED[scheme], BODY + " ")
    assert not accepted(scheme, TIMED[scheme], key="b3RoZXI=")


def test_gitlab_and_graph_send_the_secret_itself():
    assert accepted("gitlab", {"X-Gitlab-Token": KEY})
    items = f'{{"clientState": "{KEY}"}}'
    assert accepted("graph", {}, f'{{"value": [{items}, {{"clientState": "b2xk"}}]}}')
    for forged in ("", items + ", {}", items + ', {"clientState": 1}', "1"):
        assert not accepted("graph", {}, f'{{"value": [{forged}]}}')


NAMES = ["x-hub-signature-256", "x-shopify-hmac-sha256", "x-gitlab-token", "x-twilio-signature"]
NAMES += ["x-wc-webhook-signature", "content-type", *(n for h in TIMED.values() for n in h)]
VALUES = st.text(st.characters(max_codepoint=255)) | st.sampled_from(
    [str(NOW), f"t={NOW},v1=", "v1,", "9" * 5000]
)


@given(st.fixed_dictionaries(dict.fromkeys(NAMES, VALUES)), st.text())
def test_no_malformed_signature_is_accepted_or_crashes(headers, body):
    for scheme in Scheme.__args__:
        assert not accepted(scheme, headers, body, url="https://a.test/", header=NAMES[0])
