"""Builds an HTTP step's request, with each value made to fit its place."""

import re
from typing import NamedTuple
from urllib.parse import quote

import httpx

from tidegate import templates, variables
from tidegate.context import Context
from tidegate.definitions import Http
from tidegate_runner import fitting
from tidegate_runner.values import Scope, StepFailed

_HOST = re.compile(r"[\w.:\[\]-]+")


class Request(NamedTuple):
    method: str
    url: httpx.URL
    headers: httpx.Headers
    body: bytes
    caller_chose_host: bool


def build(http: Http, number: int, context: Context, scope: Scope) -> Request:
    method = http.method.upper()
    headers = httpx.Headers(encoding="utf-8")
    headers["User-Agent"] = "Tidegate"
    headers["Idempotency-Key"] = f"{context.trigger.id}-{context.flow}-{number}"
    if context.traceparent:
        headers["traceparent"] = context.traceparent
    for name, template in http.headers.items():
        value = scope.fill(template).strip(" \t")
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise StepFailed(f"the header {name} would hold a line break or control character")
        headers[name] = value
    body, content_type = b"", ""
    if isinstance(http.body, str):
        content_type = headers.get("Content-Type", "text/plain; charset=utf-8")
        body = fitting.text_body(http.body, content_type.lower(), scope).encode()
    elif http.body is not None:
        content_type = "application/json"
        body = variables.as_json(scope.fill_json(http.body)).encode()
    elif method not in ("GET", "HEAD"):
        body, content_type = context.trigger.body, context.trigger.headers.get("content-type", "")
    if content_type:
        headers.setdefault("Content-Type", content_type)
    chose = any(
        name in scope.from_caller and templates.chooses_host(before)
        for name, before in templates.places(http.url)
    )
    return Request(method, _url(http.url, scope), headers, body, chose)


def _url(template: str, scope: Scope) -> httpx.URL:
    # In "user:${password}@host" the value belongs to the credentials.
    authority = re.match(r"[^/?#]*//[^/?#]*@", template)
    in_credentials = len(templates.places(authority[0])) if authority else 0

    def render(name: str, before: str) -> str:
        text = scope.text(name)
        if not before:
            return text
        if templates.chooses_host(before) and before.count(templates.HOLE) >= in_credentials:
            if not _HOST.fullmatch(text):
                raise StepFailed(f'the variable "{name}" must be a host name or port')
            return text
        if text in (".", "..") and "?" not in before:
            raise StepFailed(f'the variable "{name}" would lead out of its place in the path')
        return quote(text, safe="", errors="backslashreplace")

    try:
        url = httpx.URL(templates.fill(template, render))
    except httpx.InvalidURL as error:
        raise StepFailed(f"the URL is not valid: {error}") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise StepFailed("the URL must start with https:// or http:// and a host")
    return url
