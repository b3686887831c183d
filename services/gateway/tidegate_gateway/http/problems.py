"""Defines HttpError, which is sent to the client as RFC 9457 problem details."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec
import structlog

from tidegate.basics.errors import Invalid
from tidegate.bodies import forms
from tidegate.replies import Problem

MEDIA_TYPE = "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}


class HttpError(Exception):
    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = forms.readable(detail)
        self.errors = list[str]()
        self.headers = dict(headers or _HEADERS.get(status, {}))

    @classmethod
    def invalid(cls, error: Invalid) -> "HttpError":
        refusal = cls(400, str(error))
        refusal.errors = [forms.readable(str(fault)) for fault in error.faults]
        return refusal

    @property
    def body(self) -> bytes:
        title = HTTPStatus(self.status).phrase
        problem = Problem("about:blank", title, self.status, self.detail, self.errors)
        return msgspec.json.encode(problem)


def unexpected(error: Exception) -> HttpError:
    structlog.get_logger().error("request_failed", exc_info=error)
    return HttpError(500, "the gateway failed; its process log has the cause")
