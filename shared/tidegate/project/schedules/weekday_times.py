"""Parses times such as `Montag=12:00,13:00|lastdayofmonth=23:59`, in German or English."""

import re
from functools import lru_cache

from tidegate.basics.errors import suggest
from tidegate.project.schedules.lines import Dates, Line

ENGLISH = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
GERMAN = ("Montag", "Dienstag", "Mittwoch", "Donnerstag", "Freitag", "Samstag", "Sonntag")
FIRST_DAY, LAST_DAY, FIRST_WORKDAY = Dates("1"), Dates("L"), Dates("1-3", only="first workday")

_WEEKDAYS = {name.lower(): n for names in (ENGLISH, GERMAN) for n, name in enumerate(names)}
_WEEKDAYS["sonnabend"] = 5
_DAYS = {name: Dates(weekdays=str((n + 1) % 7)) for name, n in _WEEKDAYS.items()} | {
    "firstdayofmonth": FIRST_DAY,
    "erstertagimmonat": FIRST_DAY,
    "lastdayofmonth": LAST_DAY,
    "letztertagimmonat": LAST_DAY,
    "firstweekdayofmonth": FIRST_WORKDAY,
    "ersterwochentagimmonat": FIRST_WORKDAY,
}
_TIME = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])")


def weekday(name: str) -> int:
    """Returns the number of an English or German weekday, where Monday is 0."""
    if (number := _WEEKDAYS.get(name.strip().lower())) is None:
        raise ValueError(f'"{name}" is not a weekday{suggest(name, _WEEKDAYS)}')
    return number


@lru_cache(maxsize=16384)
def parse(text: str) -> tuple[Line, ...]:
    minutes: dict[Dates, set[int]] = {}
    for entry in filter(None, "".join(text.split()).split("|")):
        day, _, times = entry.partition("=")
        if (dates := _DAYS.get(day.lower())) is None:
            raise ValueError(f'"{day}" is not a weekday or day of the month{suggest(day, _DAYS)}')
        for item in times.rstrip(",").split(","):
            if not (match := _TIME.fullmatch(item)):
                raise ValueError(f'in "{entry}": "{item}" is not a time from 0:00 to 23:59')
            minutes.setdefault(dates, set()).add(60 * int(match[1]) + int(match[2]))
    if not minutes:
        raise ValueError('needs a day and a time, such as "monday=9:00"')
    return tuple(Line(dates, tuple(sorted(found))) for dates, found in minutes.items())
