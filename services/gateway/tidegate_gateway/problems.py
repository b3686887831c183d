"""Errors as RFC 9457 problem details."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec
import structlog

from tidegate import forms
from tidegate.faults import Invalid
from tidegate.replies import Problem

MEDIA_TYPE = "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}


class Refuse(Exception):
    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = forms.readable(detail)
        self.errors = list[str]()
        self.headers = dict(headers or _HEADERS.get(status, {}))

    @classmethod
    def invalid(cls, error: Invalid) -> "Refuse":
        refusal = cls(400, str(error))
        refusal.errors = [forms.readable(str(fault)) for fault in error.faults]
        return refusal

    @property
    def body(self) -> bytes:
        title = HTTPStatus(self.status).phrase
        problem = Problem("about:blank", title, self.status, self.detail, self.errors)
        return msgspec.json.encode(problem)


def unexpected(error: Exception) -> Refuse:
    structlog.get_logger().error("request_failed", exc_info=error)
    return Refuse(500, "the gateway failed; its process log has the cause")
