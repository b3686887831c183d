"""Signs a request by Standard Webhooks."""

import base64
import contextlib
import hmac
import time
from collections.abc import Sequence

from tidegate.steps.errors import StepFailed


def headers(secrets: Sequence[str], message_id: str, body: bytes) -> dict[str, str]:
    """The `standardwebhooks` package signs only text, and a step may send any bytes."""
    timestamp = str(int(time.time()))
    content = b".".join((message_id.encode(), timestamp.encode(), body))
    digests = (hmac.digest(_key(secret), content, "sha256") for secret in secrets)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(one).decode()}" for one in digests),
    }


def _key(secret: str) -> bytes:
    encoded = secret.removeprefix("whsec_").rstrip("=")
    with contextlib.suppress(ValueError):
        if key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True):
            return key
    raise StepFailed('the secret of `sign` must be base64, with or without "whsec_" before it')
