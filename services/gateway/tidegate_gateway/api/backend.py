"""Holds the parts of the gateway that routes work with, and the parameters that they share."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar, cast

import msgspec
from litestar import Request
from litestar.di import NamedDependency
from litestar.openapi.spec import OpenAPIMediaType, Operation, Reference, RequestBody
from litestar.params import QueryParameter, SkipValidation
from msgspec import Struct

from tidegate.basics.errors import suggest
from tidegate.basics.ranges import END
from tidegate.project.secrets import Secrets
from tidegate.replies import Finding, Page
from tidegate.service.life_cycle import Service
from tidegate.store.apply import Applier
from tidegate.store.open_pauses import OpenPauses
from tidegate_gateway.access.gate import Gate
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api.key_values import KeyValues
from tidegate_gateway.feed.event_feed import EventFeed
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress.intake import Intake
from tidegate_gateway.ingress.refusal_history import RefusalHistory
from tidegate_gateway.ingress.topic_events import TopicEvents
from tidegate_gateway.monitoring.backlog_history import BacklogHistory
from tidegate_gateway.monitoring.recent import Recent
from tidegate_gateway.projection.reader import Projection

T = TypeVar("T")
R = TypeVar("R")
BODY_SCHEMAS: dict[str, Any] = {}
AnyRequest = Request[Any, Any, Any]


@dataclass(frozen=True)
class Gateway:
    service: Service
    projection: Projection
    applier: Applier
    paused: OpenPauses
    refusals: RefusalHistory
    intake: Intake
    topics: TopicEvents
    gate: Gate
    events: EventFeed
    secrets: Secrets
    backlog: BacklogHistory
    key_values: KeyValues = field(default_factory=KeyValues)
    checkup: Recent[list[Finding]] = field(default_factory=Recent)

    def base_url(self, request: AnyRequest) -> str:
        return (self.service.settings.public_url or str(request.base_url)).rstrip("/")


Backend = NamedDependency[SkipValidation[Gateway]]
Limit = Annotated[int, QueryParameter(ge=1, le=1000)]
Cursor = Annotated[str | None, QueryParameter(description="`next` of the page before")]
DiscardWaiting = Annotated[bool, QueryParameter(name="discardWaiting")]


def access(request: AnyRequest) -> Access:
    return cast(Access, cast(dict[str, Any], request.scope)["access"])


def before(cursor: str | None) -> int:
    if not cursor:
        return END
    if not (cursor.isascii() and cursor.isdecimal() and len(cursor) <= 18):
        raise HttpError(400, "cursor: must be the `next` of an earlier page")
    return int(cursor)


def page_by_name(
    table: Mapping[str, T], cursor: str | None, limit: int, view: Callable[[T], R]
) -> Page[R]:
    names = sorted(table)
    rest = names[bisect_right(names, cursor or "") :]
    following = rest[limit - 1] if len(rest) > limit else None
    return Page([view(table[name]) for name in rest[:limit]], following)


def named(table: Mapping[str, T], kind: str, name: str) -> T:
    if name not in table:
        raise HttpError(404, f'there is no {kind} "{name}"{suggest(name, table)}')
    return table[name]


async def json_body(request: AnyRequest) -> object:
    try:
        return msgspec.json.decode((await request.body()).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"the body is not valid JSON: {error}") from None


def takes(kind: type[Struct]) -> type[Operation]:
    """Documents a body that the route decodes itself, to name every fault in it."""
    (reference,), schemas = msgspec.json.schema_components(
        [kind], ref_template="#/components/schemas/{name}"
    )
    BODY_SCHEMAS.update(schemas)

    @dataclass
    class WithBody(Operation):
        def __post_init__(self) -> None:
            body = OpenAPIMediaType(schema=Reference(ref=reference["$ref"]))
            self.request_body = RequestBody({"application/json": body}, required=True)

    return WithBody
