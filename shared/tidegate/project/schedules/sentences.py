"""Describes a schedule in a sentence, in English or German."""

from datetime import timedelta
from typing import Literal, NamedTuple

from cron_descriptor import ExpressionDescriptor, Options

from tidegate.project.definitions import Schedule
from tidegate.project.schedules import cron, weekday_times
from tidegate.project.schedules.lines import Line
from tidegate.project.schedules.timetable import Timetable

Language = Literal["en", "de"]


class _Words(NamedTuple):
    locale: str
    weekdays: tuple[str, ...]
    month_days: tuple[str, ...]
    on: str
    at: str
    and_: str
    one: tuple[str, ...]
    many: tuple[str, ...]
    not_in_hours: str
    not_on: str
    first: str


_WORDS = {
    "en": _Words(
        "en_US",
        weekday_times.ENGLISH,
        tuple(f"the {day} of the month" for day in ("first day", "last day", "first weekday")),
        "on {}",
        "at",
        "and",
        ("every day", "every hour", "every minute", "every second"),
        ("every {} days", "every {} hours", "every {} minutes", "every {} seconds"),
        "not in the hours starting at {}",
        "not on {}",
        "first at {}",
    ),
    "de": _Words(
        "de_DE",
        weekday_times.GERMAN,
        ("ersten Tag des Monats", "letzten Tag des Monats", "ersten Wochentag des Monats"),
        "am {}",
        "um",
        "und",
        ("jeden Tag", "jede Stunde", "jede Minute", "jede Sekunde"),
        ("alle {} Tage", "alle {} Stunden", "alle {} Minuten", "alle {} Sekunden"),
        "nicht in den Stunden ab {}",
        "nicht am {}",
        "erstmals {}",
    ),
}
_MONTH_DAYS = (weekday_times.FIRST_DAY, weekday_times.LAST_DAY, weekday_times.FIRST_WORKDAY)


def describe(schedule: Schedule, table: Timetable, language: Language) -> str:
    words = _WORDS[language]
    if table.interval:
        parts = [_interval(table.interval, words)]
    elif schedule.cron:
        parts = [_cron(expression, words) for expression in cron.expressions(schedule.cron)]
    else:
        parts = [_times(line, words) for line in table.lines]
    if hours := [f"{hour:02}:00" for hour in sorted(table.skips.hours)]:
        parts.append(words.not_in_hours.format(_series(hours, words)))
    if days := [words.weekdays[day] for day in sorted(table.skips.weekdays)]:
        parts.append(words.not_on.format(_series(days, words)))
    if table.first:
        parts.append(words.first.format(f"{table.first.astimezone(table.zone):%Y-%m-%d %H:%M}"))
    sentence = "; ".join(parts)
    return f"{sentence[0].upper()}{sentence[1:]} ({table.zone.key})"


def _series(items: list[str], words: _Words) -> str:
    return f" {words.and_} ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _interval(interval: timedelta, words: _Words) -> str:
    seconds, sizes = interval.total_seconds(), (86400, 3600, 60, 1)
    unit = next((n for n, size in enumerate(sizes) if seconds % size == 0), 3)
    count = seconds / sizes[unit]
    return words.one[unit] if count == 1 else words.many[unit].format(f"{count:.10g}")


def _times(line: Line, words: _Words) -> str:
    if line.dates in _MONTH_DAYS:
        day = words.month_days[_MONTH_DAYS.index(line.dates)]
    else:
        day = words.weekdays[int(line.dates.weekdays) - 1]
    clock = [f"{minute // 60:02}:{minute % 60:02}" for minute in line.minutes]
    return f"{words.on.format(day)} {words.at} {_series(clock, words)}"


def _cron(expression: str, words: _Words) -> str:
    options = Options()
    options.locale_code, options.use_24hour_time_format = words.locale, True
    try:
        sentence = ExpressionDescriptor(expression, options).get_description()
    except Exception:
        # cron-descriptor knows fewer spellings than the parser does.
        return f"cron {expression}"
    return sentence[0].lower() + sentence[1:]
