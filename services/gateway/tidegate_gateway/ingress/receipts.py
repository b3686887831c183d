"""Builds the receipt that a sender gets for a stored delivery, in a form that it understands."""

from typing import NamedTuple

import msgspec

from tidegate.basics.statuses import Status
from tidegate.bodies import forms
from tidegate.bodies.flow_responses import Response
from tidegate.project.definitions import Webhook

_EMPTY_TWIML = b"<Response/>"


class Receipt(NamedTuple):
    # This is None for a handshake, and for a repeat of a delivery whose history has expired.
    trigger_id: str | None
    body: bytes
    status: int = 200
    # None stands for the headers of a JSON body.
    headers: dict[str, str] | None = None

    @classmethod
    def of(cls, trigger_id: str | None, response: Response) -> "Receipt":
        return cls(trigger_id, response.body, response.status, response.headers)


def accepted(webhook: Webhook, content_type: str, trigger_id: str) -> Receipt:
    return _senders_own(webhook, content_type, trigger_id) or Receipt(
        trigger_id, b'{"triggerId":"%s","status":"QUEUED"}' % trigger_id.encode()
    )


def repeat(
    webhook: Webhook, content_type: str, first_id: str | None, status: Status | None
) -> Receipt:
    facts = {"triggerId": first_id, "status": status, "duplicate": True}
    if webhook.reply == "flow" and status is Status.ERROR:
        # This caller takes a 200 to mean that the flow has done its work.
        return Receipt(first_id, msgspec.json.encode(facts | {"error": "the flow failed"}), 500)
    own = _senders_own(webhook, content_type, first_id)
    return own or Receipt(first_id, msgspec.json.encode(facts))


def _senders_own(webhook: Webhook, content_type: str, trigger_id: str | None) -> Receipt | None:
    """Spares two senders JSON: Twilio reads it as instructions, and Slack shows it to its user."""
    scheme = webhook.verify and webhook.verify.scheme
    if scheme == "twilio":
        return Receipt(trigger_id, _EMPTY_TWIML, headers={"Content-Type": "text/xml"})
    if scheme == "slack" and forms.media_type(content_type) == forms.URLENCODED:
        return Receipt(trigger_id, b"", headers={})
    return None
