"""Holds the reply to an HTTP step's request, and decides whether it is a success or a retry."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from multidict import CIMultiDictProxy

from tidegate.basics import units
from tidegate.bodies import charsets, forms
from tidegate.project.definitions import Http
from tidegate.steps.errors import BadInput, StepFailed

_RETRIED = frozenset({401, 408, 423, 425, 429, *range(500, 600)})
_SECONDS = re.compile(r"[0-9]+(\.[0-9]*)?")
# This limit keeps an absurdly long Retry-After within what a date can hold.
_LONGEST_WAIT = units.seconds("36500d")


class Reply(NamedTuple):
    """What an HTTP step leaves in `ctx.results`."""

    status: int
    headers: CIMultiDictProxy[str]
    body: bytes

    def text(self) -> str:
        """Decodes the body by its declared charset, and drops a byte-order mark."""
        return charsets.decode(self.headers.get("Content-Type", ""), self.body)

    def json(self, **options: Any) -> Any:
        return json.loads(self.text() if _charset(self, "") else self.body, **options)


class ReplyWithoutBody(Reply):
    """Stands for a reply from the journal whose body was too large to keep."""

    @property
    def body(self) -> bytes:
        raise BadInput(
            "the reply's body was too large for the journal, so it cannot be read again; "
            "`once = false` would repeat its step"
        )


def _charset(reply: Reply, default: str = "utf-8") -> str:
    return forms.charset(reply.headers.get("Content-Type", ""), default)


def excerpt(reply: Reply) -> str:
    """Returns the start of the body as text, for the run's output and for errors."""
    return reply.body[: 64 * units.KIB].decode(_charset(reply), "replace")


def accepted(http: Http, asked: str, reply: Reply, log: Callable[[str], None]) -> Reply:
    """Returns the reply if it is a success, and else raises the step's failure."""
    if reply.status in http.ok or (200 <= reply.status < 300 and not is_retried(http, reply)):
        return reply
    if reply.body:
        log(excerpt(reply))
    raise failure(asked, reply, retried=is_retried(http, reply))


def is_retried(http: Http, reply: Reply) -> bool:
    return reply.status in _RETRIED or reply.status in http.retry_on


def failure(asked: str, reply: Reply, *, retried: bool, detail: str = "") -> StepFailed:
    message = f"{asked} answered {reply.status}"
    if not retried:
        return BadInput(message + detail)
    if wait := least_wait(reply, datetime.now(UTC)):
        message += f" and asks for a wait of {math.ceil(wait)} s"
    return StepFailed(message + detail, least_wait=wait)


def least_wait(reply: Reply, now: datetime) -> float:
    """Returns the seconds that Retry-After asks for, or zero if it cannot be read."""
    asked = reply.headers.get("Retry-After", "").strip()
    if _SECONDS.fullmatch(asked):
        return min(float(asked), _LONGEST_WAIT)
    if until := _date(asked):
        # Both dates come from the server's clock, which may differ from ours.
        seconds = (until - (_date(reply.headers.get("Date", "")) or now)).total_seconds()
        return min(max(seconds, 0), _LONGEST_WAIT)
    return 0


def _date(text: str) -> datetime | None:
    with contextlib.suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None
