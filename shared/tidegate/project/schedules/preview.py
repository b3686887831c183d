"""Lists the next instants of a schedule, for the API and the command line."""

from datetime import datetime
from itertools import islice
from typing import Annotated

from msgspec import Meta

from tidegate.basics import times
from tidegate.project.checks.schedules import timetable
from tidegate.project.definitions import Schedule, Time
from tidegate.project.schedules import sentences
from tidegate.project.schedules.sentences import Language


class PreviewRequest(Schedule, frozen=True):
    after: Time | None = None
    count: Annotated[int, Meta(ge=1, le=1000)] = 5
    language: Language = "en"


def preview(
    request: PreviewRequest, default_zone: str, now: datetime, anchor: datetime | None = None
) -> tuple[list[str], str]:
    """Without an anchor, an interval counts from the start of the preview."""
    zone = timetable("", request, default_zone, now).zone
    after = times.parse(request.after, zone.key) if request.after else now.replace(microsecond=0)
    table = timetable("", request, default_zone, anchor or after)
    instants = islice(table.following(after), request.count)
    local = [instant.astimezone(zone).isoformat() for instant in instants]
    return local, sentences.describe(request, table, request.language)
