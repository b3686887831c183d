"""Decides which redirects an HTTP step follows, and which headers and body go along."""

from urllib.parse import urljoin

from multidict import CIMultiDict
from yarl import URL

from tidegate.steps.errors import BadInput
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.http.http_request import Request, parse_url

STATUSES = (301, 302, 303, 307, 308)
_HARMLESS_HEADERS = ("accept", "content-type", "idempotency-key", "user-agent")
_ABOUT_THE_BODY = ("content-", "idempotency-key")


def follow(request: Request, reply: Reply) -> Request:
    """Returns the next request. A redirect that cannot be followed fails without a retry."""
    answered = f"{request} answered {reply.status}"
    if "Location" not in reply.headers:
        raise BadInput(f"{answered} without a Location")
    try:
        url = parse_url(urljoin(str(request.url), reply.headers["Location"]))
    except ValueError as error:
        raise BadInput(f"{answered} with a Location that is not valid: {error}") from None
    plain = request.method in ("GET", "HEAD") and not request.body
    if not (plain or reply.status in (307, 308)):
        # A 302 to the same path under HTTPS is how some servers refuse plain HTTP.
        same = (url.raw_host, url.raw_path_qs) == (request.url.raw_host, request.url.raw_path_qs)
        upgrade = same and url.scheme != request.url.scheme
        post_done = (reply.status, request.method) == (302, "POST") and not upgrade
        if not (reply.status == 303 or post_done):
            # The server has not acted on the request, and a GET would drop its body unnoticed.
            raise BadInput(f"{answered}: it has moved to {url.with_user(None)}; correct the URL")
        request = _as_get(request)
    if _origin(url) != _origin(request.url):
        if request.secret_body:
            raise BadInput(f"{request} redirects to {url.raw_host}; the body holds a secret")
        kept = [pair for pair in request.headers.items() if pair[0].lower() in _HARMLESS_HEADERS]
        request = request._replace(headers=CIMultiDict(kept), credential="")
    return request.at(url)


def _as_get(request: Request) -> Request:
    kept = [(n, v) for n, v in request.headers.items() if not n.lower().startswith(_ABOUT_THE_BODY)]
    return request._replace(method="GET", headers=CIMultiDict(kept), body=b"", secret_body=False)


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port
