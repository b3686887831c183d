"""Parses five-field cron by Debian's rules, with L, LW, 5L, #, ?, @daily and `||`.

croniter's parser is not used, because it takes `5-5` for every minute and accepts dates that never
come.
"""

import re
from datetime import date
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tidegate.project.schedules.lines import Dates, Line, next_date

MAX_EXPRESSIONS = 100
_SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
_RANGE = re.compile(r"(?:([*?])|(\w+)(?:-(\w+))?)(?:/([0-9]{1,4}))?", re.ASCII)


class _Field(NamedTuple):
    name: str
    least: int
    most: int
    words: str = ""

    def number(self, text: str) -> int:
        for number, word in enumerate(self.words.split(), self.least):
            if text in (word, word[:3]):
                return number
        if text.isdecimal() and len(text) < 5 and self.least <= int(text) <= self.most:
            return int(text)
        named = f" or a name such as {self.words[:3]}" if self.words else ""
        raise ValueError(f'{self.name} "{text}" is not from {self.least} to {self.most}{named}')

    def values(self, items: list[str]) -> list[int]:
        return sorted({value for item in items for value in self._range(item)})

    def _range(self, item: str) -> list[int]:
        match = _RANGE.fullmatch(item)
        if not match or (match[1] == "?" and self not in (_DAY, _WEEKDAY)):
            raise ValueError(f'{self.name} "{item}" is not a value, range or step')
        star, first, last, step = match.groups()
        start = self.least if star else self.number(first)
        end = self.number(last) if last else self.most if star or step else start
        if step and int(step) == 0:
            raise ValueError(f'{self.name} "{item}" has a step of 0')
        if step and int(step) > self.most + 1:
            raise ValueError(f'{self.name} "{item}" steps past {self.most}; use `every` for that')
        if self is _WEEKDAY:
            return [day % 7 for day in range(start, end + 7 * (end < start) + 1, int(step or 1))]
        if end < start:
            halves = f"{start}-{self.most},{self.least}-{end}"
            raise ValueError(f'{self.name} "{item}" runs backwards; write {halves}')
        return list(range(start, end + 1, int(step or 1)))


_MINUTE, _HOUR, _DAY = _Field("minute", 0, 59), _Field("hour", 0, 23), _Field("day", 1, 31)
_MONTH, _WEEKDAY = _Field("month", 1, 12, _MONTHS), _Field("weekday", 0, 7, _WEEKDAYS)


def expressions(text: str) -> list[str]:
    """Splits a text at `||` into lower-case expressions, with shorthands written out."""
    parts = [" ".join(part.lower().split()) for part in text.split("||") if part.strip()]
    if not 0 < len(parts) <= MAX_EXPRESSIONS:
        raise ValueError(f"needs 1 to {MAX_EXPRESSIONS} expressions, such as 0 10 * * 1")
    return [_SHORTHANDS.get(part, part) for part in parts]


@lru_cache(maxsize=16384)
def parse(text: str) -> tuple[Line, ...]:
    lines: list[Line] = []
    for expression in expressions(text):
        try:
            lines += _lines(expression)
        except ValueError as error:
            raise ValueError(f'in "{expression}": {error}') from None
    return tuple(lines)


def _lines(expression: str) -> list[Line]:
    fields = expression.split()
    if expression.startswith("@"):
        raise ValueError(f"the shorthands are {', '.join(_SHORTHANDS)}")
    if len(fields) > 5:
        raise ValueError(
            f"{len(fields)} fields are refused, because dialects disagree on whether the sixth is "
            "seconds or years; use five, or `every` for seconds"
        )
    if len(fields) < 5:
        raise ValueError("five fields are needed: minute, hour, day, month and weekday")
    minute, hour, day, month, weekday = fields
    hours, within = _HOUR.values(hour.split(",")), _MINUTE.values(minute.split(","))
    months = _listed(_MONTH.values(month.split(",")))
    days, weekdays = _days(day), _weekdays(weekday)
    # By Debian's rule either the day or the weekday may match, unless one starts with a star.
    if day[0] in "*?" or weekday[0] in "*?":
        dates = [d._replace(months=months, weekdays=w) for d, w in product(days, weekdays)]
    else:
        dates = [d._replace(months=months) for d in days]
        dates += [Dates("*", months, w) for w in weekdays]
    dates = [d for d in dates if next_date(d, date(2000, 1, 1))]
    if not dates:
        raise ValueError("that date never comes")
    minutes = tuple(60 * h + m for h in hours for m in within)
    return [Line(d, minutes, "*" in (minute[0], hour[0])) for d in dates]


def _listed(values: list[int]) -> str:
    return ",".join(map(str, values))


def _days(field: str) -> list[Dates]:
    special = {"l": Dates("L"), "lw": Dates("26-31", only="last workday")}
    items = field.split(",")
    plain = _DAY.values([item for item in items if item not in special])
    listed = [Dates("*" if len(plain) == 31 else _listed(plain))] if plain else []
    return listed + [dates for item, dates in special.items() if item in items]


def _weekdays(field: str) -> list[str]:
    special, plain = set(), []
    for item in field.split(","):
        if match := re.fullmatch(r"(\w+)#(\w*)", item):
            if match[2] not in ("1", "2", "3", "4", "5"):
                raise ValueError(f'weekday "{item}" needs 1 to 5 after the #')
            special.add(f"{_WEEKDAY.number(match[1]) % 7}#{match[2]}")
        elif match := re.fullmatch(r"(\w+)l", item):
            special.add(f"L{_WEEKDAY.number(match[1]) % 7}")
        else:
            plain.append(item)
    values = _WEEKDAY.values(plain)
    return sorted(special) + (["*" if len(values) == 7 else _listed(values)] if values else [])
