"""Errors as RFC 9457 problem details."""

from collections.abc import Sequence
from http import HTTPStatus

import msgspec

from tidegate.replies import Problem

MEDIA_TYPE = "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}


class Refuse(Exception):
    def __init__(self, status: int, detail: str, errors: Sequence[str] = ()) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail.encode(errors="backslashreplace").decode()
        self.errors = list(errors)
        self.headers = _HEADERS.get(status, {})

    @property
    def body(self) -> bytes:
        title = HTTPStatus(self.status).phrase
        problem = Problem("about:blank", title, self.status, self.detail, self.errors)
        return msgspec.json.encode(problem)
