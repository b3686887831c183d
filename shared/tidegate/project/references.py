"""Parses the placeholders that name a part of the trigger, or of an earlier step's result."""

import re
from functools import lru_cache
from typing import NamedTuple

from tidegate.basics.errors import suggest
from tidegate.project import selectors

# Each of these parts of a request or reply holds texts by name.
TABLES = ("headers", "query", "form")
OF_A_TRIGGER = ("id", "json", "text", *TABLES)
OF_A_REPLY = ("status", "json", "text", "headers")
_PLAIN = ("id", "text", "status")
# As part of a key these would make a condition false without a word.
_OPERATOR = re.compile(r"[=<>|!&(]+|:-|\?\?| (and|or|not|in|is|[-+*/]) | $")
_REFERENCE = re.compile(r"(triggers?|steps)\.(.*)", re.DOTALL)


class Reference(NamedTuple):
    # This is the name of a step, or None for the trigger.
    step: str | None
    path: tuple[str, ...]
    # It stands for all triggers of a batch, whose bodies make one array.
    of_batch: bool = False


@lru_cache(maxsize=4096)
def parse(name: str) -> Reference | None:
    """Returns None for the name of a variable. Raises ValueError if the path is malformed."""
    if not (match := _REFERENCE.fullmatch(name)):
        return None
    if operator := _OPERATOR.search(re.sub(r"\\.", "x", match[2])):
        raise ValueError(
            f'${{{name}}} takes only a path, so work "{operator[0].strip()}" out in a Python step; '
            "if it is part of a key, put a backslash before it"
        )
    try:
        path = selectors.parse(f"json:{match[2]}").path
    except ValueError:
        raise ValueError(f"${{{name}}} needs a path such as .json.items[0].sku") from None
    if match[1] == "steps":
        return Reference(path[0], path[1:])
    return Reference(None, path, match[1] == "triggers")


def check_path(path: tuple[str, ...], parts: tuple[str, ...]) -> None:
    """Raises ValueError if nothing that has only these parts can have this path."""
    if not path:
        return
    part, *rest = path
    if part not in parts:
        hint = suggest(part, parts) or f"; it has {', '.join(parts)}"
        raise ValueError(f'there is no part "{part}"{hint}')
    if part in TABLES and len(rest) > 1:
        raise ValueError(rf"{part} takes one name; write a dot within it as \.")
    if part in _PLAIN and rest:
        raise ValueError(f"{part} has no parts")
