"""Renders pages. What a template prints is escaped, and no page may load from elsewhere."""

import contextlib
import re
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import urlencode

import msgspec
from litestar import Response

from tidegate.basics import times
from tidegate.model.stop_reasons import failed_trigger, is_failure, quoted_error
from tidegate.project.definitions import awaits
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api.backend import AnyRequest
from tidegate_gateway.projection.waits import without_reason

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
_INSTANT = re.compile(r"(?<= at )(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00)")


class _Visit(NamedTuple):
    asker: Access | None
    now: datetime


# Imported macros cannot see a page's values, so they get these through functions.
_visit = ContextVar[_Visit]("visit")


def local(time: datetime, style: str = "") -> str:
    """Writes a time in the project's zone, in which schedules and filters are read too."""
    now = _visit.get().now
    time = time.astimezone(now.tzinfo)
    if style == "clock":
        return f"{time:%H:%M:%S}.{time.microsecond // 1000:03}"
    year = "" if time.year == now.year else f" {time.year}"
    return f"{time:%b} {time.day}{year}, {time:%H:%M:%S %Z}"


def with_times(text: str) -> str:
    """Shows the instant in a sentence such as "a retry at ..." like every other time."""

    def shown(instant: str) -> str:
        with contextlib.suppress(ValueError, OverflowError):
            return local(datetime.fromisoformat(instant))
        return instant

    return _INSTANT.sub(lambda found: shown(found[0]), text)


def duration(milliseconds: float) -> str:
    seconds = milliseconds / 1000
    if seconds < 1:
        return f"{milliseconds:.{1 if milliseconds < 10 else 0}f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def took(began: datetime, ended: datetime | None) -> str:
    return duration((ended - began).total_seconds() * 1000) if ended else ""


def pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def query(**parameters: object) -> str:
    """Leaves out what is empty. False is not, since a filter can ask for it."""
    given = {name: value for name, value in parameters.items() if value or value is False}
    spelled = {n: str(v).lower() if isinstance(v, bool) else v for n, v in given.items()}
    return urlencode(spelled, doseq=True)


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
    templates.filters.update(
        duration=duration, pretty=pretty, local=local, with_times=with_times, number="{:,}".format
    )
    templates.globals.update(
        took=took,
        awaits=awaits,
        query=query,
        is_failure=is_failure,
        failed_trigger=failed_trigger,
        quoted_error=quoted_error,
        without_reason=without_reason,
        who=lambda: _visit.get().asker,
    )
    return templates


def page(request: AnyRequest, template: str, code: int = 200, /, **values: Any) -> Response[bytes]:
    scope = cast(dict[str, Any], request.scope)
    asker, zone = scope.get("access"), scope["zone"]
    section = request.url.path.split("/")[1]
    frame = {
        "asker": asker,
        "csrf": asker.csrf if asker else None,
        "section": section,
        "zone": zone,
        "search_text": request.query_params.get("q", "") if section == "search" else "",
    }
    _visit.set(_Visit(asker, datetime.now(times.zone(zone))))
    html = _templates().get_template(f"{template}.html").render(frame | values)
    body = html.encode(errors="replace")
    return Response(body, status_code=code, media_type="text/html", headers=HEADERS)
