"""Parses a sender's request, and separates its tokens from what may be stored of it."""

import base64
import contextlib
import re
from collections.abc import Collection, Sequence
from string import punctuation
from urllib.parse import quote, unquote, unquote_plus, unquote_to_bytes

from tidegate.basics.units import KIB
from tidegate.project.secrets import is_secret_header
from tidegate.project.selectors import WITHHELD, Selector, fingerprint
from tidegate_gateway.http import bodies
from tidegate_gateway.http.asgi import Receive, Scope
from tidegate_gateway.http.problems import HttpError

MAX_HEADERS = 64 * KIB
MAX_QUERY = 32 * KIB

_PREVIEWER = re.compile(
    r"Slackbot-LinkExpanding|Slack-ImgProxy|facebookexternalhit|Facebot|Twitterbot|Discordbot"
    r"|TelegramBot|WhatsApp/|LinkedInBot|SkypeUriPreview|MicrosoftPreview|BingPreview|Applebot"
    r"|Mattermost-Bot|Iframely|Embedly|redditbot|Pinterestbot|Mastodon/|Snap URL Preview"
    r"|Google-PageRenderer|GoogleImageProxy|Googlebot|bingbot|Microsoft Office Existence",
    re.IGNORECASE,
)
_PURPOSE_HEADERS = ("sec-purpose", "purpose", "x-purpose", "x-moz")
# A shorter secret could occur in an innocent value by chance, so it must stand alone there.
_DISTINCTIVE_LENGTH = 8


class Incoming:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.method: str = scope["method"]
        self._receive = receive
        self._body_read = False
        # `storable` lists here the values that it has left out because they hold a secret.
        self.dropped: Sequence[tuple[Selector, str]] = ()
        self._raw_query: bytes = scope["query_string"]
        # Latin-1 loses no byte, whatever the sender meant.
        self._headers = [(n.decode("latin-1"), v.decode("latin-1")) for n, v in scope["headers"]]
        self.headers = dict(self._headers)
        self.content_type = self.headers.get("content-type", "")
        self._query: list[str] = []
        self.tokens: list[bytes] = []
        # These tokens proved valid. On an address without a token, `t` is not a secret.
        self.admitted: list[bytes] = []
        if query := scope["query_string"]:
            self._split(query)
        scheme, _, credential = self.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            self.tokens.append(credential.strip().encode("latin-1"))
        elif scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                self.tokens.append(base64.b64decode(credential + "==").partition(b":")[2])

    def _split(self, query: bytes) -> None:
        for pair in quote(query, safe=punctuation).split("&"):
            name, _, value = pair.partition("=")
            if unquote_plus(name) != "t":
                self._query.append(pair)
                continue
            # People paste tokens with a "+" unescaped, and libraries write a space as "+".
            self.tokens += {unquote_to_bytes(value), unquote_to_bytes(value.replace("+", " "))}

    @property
    def query(self) -> str:
        """Returns the query as it was sent. It may hold a token, so it must not be stored."""
        return self._raw_query.decode(errors="surrogateescape")

    def take(self, names: Collection[str]) -> dict[str, str]:
        """Removes these parameters from the query, and gives the first value of each."""
        taken: dict[str, str] = {}
        kept = []
        for pair in self._query:
            name, _, value = map(unquote_plus, pair.partition("="))
            if name in names:
                taken.setdefault(name, value)
            else:
                kept.append(pair)
        self._query = kept
        return taken

    @property
    def only_looks(self) -> bool:
        """Tells whether this is a probe, a prefetch or a link preview, which must start no run."""
        if self.method != "GET":
            return self.method in ("HEAD", "OPTIONS")
        purpose = " ".join(self.headers.get(name, "") for name in _PURPOSE_HEADERS).lower()
        if "prefetch" in purpose or "preview" in purpose:
            return True
        return bool(_PREVIEWER.search(self.headers.get("user-agent", "")))

    def as_sent(self) -> tuple[list[tuple[str, str]], str]:
        """Returns the headers and query that selectors may name. Values may still hold secrets."""
        # Only the gateway may add the WITHHELD header, or a sender could forge a fingerprint.
        headers = [h for h in self._headers if not (is_secret_header(h[0]) or h[0] == WITHHELD)]
        return headers, "&".join(self._query)

    def storable(
        self, secrets: Sequence[str], compared: Collection[str]
    ) -> tuple[list[tuple[str, str]], str]:
        """Returns the headers and query without anything that carries a secret or a valid token.

        A value among those `compared` by a `when` leaves a fingerprint, so that it still matches.
        That gives nothing away, since the definitions spell the value out.
        """
        headers, query = self.as_sent()
        values = "\n".join([f"{name}:{value}" for name, value in headers])
        if len(values) > MAX_HEADERS:
            raise HttpError(431, "the headers are larger than 64 KiB")
        if len(query) > MAX_QUERY:
            raise HttpError(414, "the query is longer than 32 KiB")
        # A proxy may repeat the address, token included, in a header such as X-Original-URI.
        known = [*secrets, *(token.decode("latin-1") for token in self.admitted)]
        everything = _with_decodings(f"{values}\n{query}")
        if found := [secret for secret in known if secret in everything]:
            headers, query = self._without(found, headers)
            headers += [(WITHHELD, fingerprint(*one)) for one in self.dropped if one[1] in compared]
        return headers, query

    def _without(
        self, secrets: list[str], headers: list[tuple[str, str]]
    ) -> tuple[list[tuple[str, str]], str]:
        kept, pairs, dropped = [], [], []
        for name, value in headers:
            if name != "content-type" and _carries(value, secrets):
                dropped.append((Selector("header", name), value))
            else:
                kept.append((name, value))
        for pair in self._query:
            name, _, value = pair.partition("=")
            if _carries(value, secrets):
                dropped.append((Selector("parameter", unquote_plus(name)), unquote_plus(value)))
            else:
                pairs.append(pair)
        self.dropped = dropped
        return kept, "&".join(pairs)

    async def read(self, body: bodies.Body) -> None:
        length = None if "transfer-encoding" in self.headers else self.headers.get("content-length")
        await body.read(self._receive, length, self.headers.get("content-encoding", ""))
        self._body_read = True

    async def skip_body(self) -> None:
        if not self._body_read and "expect" not in self.headers:
            await bodies.skip(self._receive)


def _with_decodings(text: str) -> str:
    """Returns the text, followed by its decodings as a URL path and as a query."""
    if "%" not in text and "+" not in text:
        return text
    return "\n".join((text, unquote(text, "latin-1"), unquote_plus(text, "latin-1")))


def _carries(value: str, secrets: list[str]) -> bool:
    value = _with_decodings(value)
    return any(
        secret in value
        if len(secret) >= _DISTINCTIVE_LENGTH
        else re.search(rf"(?m)(^|[=/ ]){re.escape(secret)}($|[&; ])", value)
        for secret in secrets
    )
