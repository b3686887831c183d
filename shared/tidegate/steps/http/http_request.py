"""Builds an HTTP step's request, and escapes each value for its place in the URL or body."""

import base64
import contextlib
import re
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from multidict import CIMultiDict
from yarl import URL

from tidegate.bodies import charsets, encoding, forms
from tidegate.context import Context, Trigger
from tidegate.project import references, templates
from tidegate.project.definitions import Http
from tidegate.steps import body_templates
from tidegate.steps.errors import BadInput, StepFailed
from tidegate.steps.http import signing
from tidegate.steps.scope import Scope

_HOST = re.compile(r"[\w.:\[\]-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_XML_ENCODING = re.compile(r"""\A(<\?xml[^>]*?encoding\s*=\s*["'])[^"']*""")
_LEFT_AS_WRITTEN = "%/?:@!$&'()*+,;=[]"
# aiohttp sets these headers itself. A wrong one from the step would cut the body short.
_FRAMING = ("content-length", "transfer-encoding")


class Request(NamedTuple):
    method: str
    url: URL
    headers: CIMultiDict[str]
    body: bytes
    caller_chose_host: bool
    secret_body: bool = False
    # This is what Tidegate itself has put into the Authorization header, kept for masking.
    credential: str = ""

    def __str__(self) -> str:
        return f"{self.method} {self.url}"

    def at(self, url: URL) -> "Request":
        """Points the request at a URL, and moves its user and password to Authorization."""
        moved = self._replace(url=url.with_user(None))
        return moved.with_basic(url.user or "", url.password or "") if moved.url != url else moved

    def with_basic(self, user: str, password: str) -> "Request":
        if ":" in user:
            raise StepFailed('a user name for Basic authentication cannot hold ":"')
        pair = forms.readable(f"{user}:{password}").encode()
        return self.with_credential("Basic", base64.b64encode(pair).decode())

    def with_credential(self, scheme: str, credential: str) -> "Request":
        headers = self.headers.copy()
        headers["Authorization"] = f"{scheme} {credential}"
        return self._replace(headers=headers, credential=credential)


def build(http: Http, idempotency_key: str, context: Context, scope: Scope) -> Request:
    method = http.method.upper()
    headers = CIMultiDict({"Idempotency-Key": idempotency_key})
    if context.traceparent:
        headers["traceparent"] = context.traceparent
    if context.tracestate:
        headers["tracestate"] = context.tracestate
    for name, template in http.headers.items():
        value = scope.fill(template).strip(" \t")
        if _CONTROL.search(value):
            raise StepFailed(f"the header {name} would hold a line break or control character")
        if name.lower() not in _FRAMING:
            headers[name] = value
    body, content_type = b"", headers.get("Content-Type", "")
    try:
        if http.body is not None:
            filled = body_templates.body(http.body, content_type, scope)
            content_type, body = encoding.encode(filled, content_type)
        elif method not in ("GET", "HEAD"):
            content_type, body = _forwarded(context.forwarded, content_type)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if content_type:
        headers["Content-Type"] = content_type
    if http.sign:
        headers.update(signing.headers(_signers(http.sign, scope), idempotency_key, body))
    url, chose = fill_url(http.url, scope), caller_chooses_host(http.url, scope)
    request = Request(method, url, headers, body, chose, scope.holds_secret(http.body)).at(url)
    if (auth := http.auth) and auth.user is not None:
        return request.with_basic(scope.fill(auth.user), scope.fill(auth.password or ""))
    return request


def _signers(sign: str | list[str], scope: Scope) -> list[str]:
    """Only the first secret has to be set, since the old one may be gone during a rotation."""
    first, *others = [sign] if isinstance(sign, str) else sign
    secrets = [scope.fill(first)]
    for other in others:
        with contextlib.suppress(StepFailed):
            secrets.append(scope.fill(other))
    return secrets


def _forwarded(trigger: Trigger, content_type: str) -> tuple[str, bytes]:
    """Forwards the trigger's body, recoded only if the step names another charset than it has."""
    received = trigger.headers.get("content-type", "")
    kind = forms.media_type(received)
    known = charsets.declared(received, trigger.body) or kind.endswith("json")
    same = forms.charset(content_type) == charsets.charset(received, trigger.body)
    if same or not (known and forms.declared_charset(content_type)):
        return content_type or received, trigger.body
    if kind == forms.URLENCODED == forms.media_type(content_type):
        return content_type, encoding.encode_form(trigger.form.items(), content_type)
    named = forms.declared_charset(content_type)
    text = _XML_ENCODING.sub(lambda prolog: prolog[1] + named, trigger.text())
    return encoding.encode(text, content_type)


def caller_chooses_host(template: str, scope: Scope) -> bool:
    return any(map(scope.is_from_caller, templates.host_names(template)))


def fill_url(template: str, scope: Scope) -> URL:
    # In "user:${password}@host" the value belongs to the credentials.
    authority = re.match(r"[^/?#]*//[^/?#]*@", template)
    in_credentials = len(templates.places(authority[0])) if authority else 0

    def render(name: str, before: str) -> str:
        text = scope.text(name)
        if not before:
            return text
        if templates.chooses_host(before) and before.count(templates.HOLE) >= in_credentials:
            if not _HOST.fullmatch(text):
                raise _unfit(name, "must be a host name or port")
            return text
        if text in (".", "..") and "?" not in before:
            raise _unfit(name, "would lead out of its place in the path")
        return quote(text, safe="", errors="backslashreplace")

    try:
        return parse_url(templates.fill(template, render))
    except ValueError as error:
        raise StepFailed(f"the URL is not valid: {error}") from None


def _unfit(name: str, why: str) -> StepFailed:
    """A variable may be mended before the next attempt, but a trigger's value stays as it is."""
    if references.parse(name):
        return BadInput(f"${{{name}}} {why}")
    return StepFailed(f'the variable "{name}" {why}')


def parse_url(text: str) -> URL:
    """Keeps the escapes of the path and query as they are, because a signature may cover them."""
    if _CONTROL.search(text) or "\t" in text:
        raise ValueError("it holds a line break or control character")
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("it must start with https:// or http:// and a host")
    path, query = (quote(part, safe=_LEFT_AS_WRITTEN) for part in (parts.path or "/", parts.query))
    site = URL(f"{parts.scheme}://{parts.netloc}")
    return site.join(URL.build(path=path, query_string=query, encoded=True))
