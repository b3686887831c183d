"""Renders pages. What a template prints is escaped, and no page may load from elsewhere."""

from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlencode

import msgspec
from litestar import Response

from tidegate.model.catalog import TOO_MANY_HELD
from tidegate.project.definitions import awaits
from tidegate_gateway.api.backend import AnyRequest

if TYPE_CHECKING:
    from jinja2 import Environment

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


ROWS = 50
Page = Response[bytes]


def duration(milliseconds: float) -> str:
    seconds = milliseconds / 1000
    if seconds < 1:
        return f"{milliseconds:.{1 if milliseconds < 10 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def took(began: datetime, ended: datetime | None) -> str:
    return duration((ended - began).total_seconds() * 1000) if ended else ""


def pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def query(**parameters: object) -> str:
    return urlencode({name: value for name, value in parameters.items() if value})


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters.update(duration=duration, pretty=pretty, number="{:,}".format)
    templates.globals.update(took=took, awaits=awaits, query=query, TOO_MANY_HELD=TOO_MANY_HELD)
    return templates


def page(request: AnyRequest, template: str, code: int = 200, /, **values: Any) -> Response[bytes]:
    asker = cast(dict[str, Any], request.scope).get("access")
    section = request.url.path.split("/")[1]
    render = _templates().get_template(f"{template}.html").render
    html = render(values, asker=asker, csrf=asker.csrf if asker else None, section=section)
    body = html.encode(errors="replace")
    return Response(body, status_code=code, media_type="text/html", headers=HEADERS)
