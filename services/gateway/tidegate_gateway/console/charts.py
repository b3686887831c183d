"""Computes the bar charts of the Overview and of a flow's page."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Literal, NamedTuple

from tidegate.basics import wall_clock
from tidegate_gateway.console.rendering import duration
from tidegate_gateway.monitoring.backlog_history import MINUTES
from tidegate_gateway.projection import activity
from tidegate_gateway.projection.activity import HALF_HOUR, MINUTE, Period
from tidegate_gateway.projection.snapshot import Snapshot, moment

SpanName = Literal["hour", "day", "week"]


class Span(NamedTuple):
    name: SpanName
    # Each of the bars stands for `step` seconds, which `per` puts into words.
    bars: int
    step: int
    per: str


SPANS = {
    span.name: span
    for span in (
        Span("hour", MINUTES, MINUTE, "a minute"),
        Span("day", 48, HALF_HOUR, "in 30 min"),
        Span("week", 56, 6 * HALF_HOUR, "in 3 h"),
    )
}


class Bar(NamedTuple):
    start: datetime
    value: float
    text: str


class Chart(NamedTuple):
    title: str
    tone: str
    figure: str
    caption: str
    peak: str
    bars: list[Bar]


def _counts(
    title: str, tone: str, what: str, span: Span, periods: list[Period], of: Callable[[Period], int]
) -> Chart:
    values = list(map(of, periods))
    bars = [Bar(moment(one.start), of(one), f"{of(one):,} {what}") for one in periods]
    caption, peak = f"{what} in the last {span.name}", f"peak {max(values):,} {span.per}"
    return Chart(title, tone, f"{sum(values):,}", caption, peak, bars)


def _around(middle: Chart, span: Span, periods: list[Period]) -> list[Chart]:
    return [
        _counts("Throughput", "good", "cycles", span, periods, lambda one: one.cycles),
        middle,
        _counts("Errors", "bad", "failed cycles", span, periods, lambda one: one.failed),
    ]


def overview(view: Snapshot, backlog: int, peaks: Mapping[int, int]) -> list[Chart]:
    span = SPANS["hour"]
    periods = activity.periods(view, None, span.step, span.bars, wall_clock.seconds())
    counts = {one.start: peaks.get(one.start // MINUTE, 0) for one in periods}
    bars = [Bar(moment(start), count, f"{count:,} waiting") for start, count in counts.items()]
    peak = f"peak {max(counts.values()):,}"
    waiting = Chart("Backlog", "busy", f"{backlog:,}", "triggers wait now", peak, bars)
    return _around(waiting, span, periods)


def of_flow(view: Snapshot, flow_id: str, span: Span) -> list[Chart]:
    periods = activity.periods(view, flow_id, span.step, span.bars, wall_clock.seconds())
    waits, waited = sum(one.waits for one in periods), sum(one.waited for one in periods)
    mean = duration(1000 * waited / waits) if waits else "none"
    caption = "on average, until a cycle starts" if waits else f"in the last {span.name}"
    peak = f"longest {duration(1000 * max(one.longest for one in periods))}" if waits else ""
    waiting = Chart("Waiting time", "busy", mean, caption, peak, list(map(_wait, periods)))
    return _around(waiting, span, periods)


def _wait(period: Period) -> Bar:
    if not period.waits:
        return Bar(moment(period.start), 0, "no cycles")
    mean, longest = 1000 * period.waited / period.waits, 1000 * period.longest
    text = f"{duration(mean)} on average, at most {duration(longest)}"
    return Bar(moment(period.start), mean, text)
