"""Parses durations, sizes and rates as the project file writes them."""

import contextlib
import re
from functools import lru_cache

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": KIB, "mib": MIB, "gib": GIB, "tib": 2**40}
_AMOUNT = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*([A-Za-z]*)\s*")
_LONGEST = 36500 * 86400


@lru_cache(maxsize=1024)
def seconds(text: str) -> float:
    # Units are lower case only: "1M" could be a minute or a month.
    match = _AMOUNT.fullmatch(text)
    if not match or match[2] not in _SECONDS:
        raise ValueError(f'"{text}" is not a duration such as "500ms", "90s", "15m", "12h", "30d"')
    value = float(match[1]) * _SECONDS[match[2]]
    if not 0 < value <= _LONGEST:
        raise ValueError(f'"{text}" must be more than zero and at most 100 years')
    return value


@lru_cache(maxsize=1024)
def size(amount: int | str) -> int:
    match = _AMOUNT.fullmatch(str(amount))
    if not match or match[2].lower() not in _BYTES:
        raise ValueError(f'"{amount}" is not a size such as 4096, "512KiB" or "32MiB"')
    return int(float(match[1]) * _BYTES[match[2].lower()])


def spacing(rate: str) -> float:
    """Returns the seconds between two starts at a rate such as "10/s" or "100/5m"."""
    count, _, period = (part.strip() for part in rate.partition("/"))
    with contextlib.suppress(ValueError, ZeroDivisionError):
        gap = seconds(period if period[:1].isdigit() else f"1{period}") / int(count)
        if 0 < gap <= _SECONDS["d"]:
            return gap
    raise ValueError(f'"{rate}" is not a rate such as "10/s", "100/5m" or, at least, "1/d"')
