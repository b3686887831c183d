"""Finds and fills the `${name}` placeholders in definitions. `$${` stands for a literal `${`."""

import re
from collections.abc import Callable

_PLACE = re.compile(r"\$\$\{|\$\{([^{}]*)(\}?)")
# In the text before a placeholder, this character stands for each earlier placeholder's value.
HOLE = "\0"


def places(template: str) -> list[tuple[str, str]]:
    """Returns the name of each placeholder, with the text that comes before it."""
    found: list[tuple[str, str]] = []

    def note(name: str, before: str) -> str:
        found.append((name, before))
        return ""

    fill(template, note)
    return found


def names(template: object) -> set[str]:
    """Returns the placeholders' names in a text, or in all texts within a list or table."""
    if isinstance(template, str):
        return {name for name, _ in places(template)}
    if isinstance(template, dict):
        return names(list(template.values()))
    if isinstance(template, list):
        return {name for item in template for name in names(item)}
    return set()


def sole_name(template: str) -> str | None:
    """Returns the name if the template is one placeholder and nothing else, or else None."""
    match = _PLACE.fullmatch(template)
    return match[1] if match and match[2] else None


def fill(template: str, render: Callable[[str, str], str]) -> str:
    """Replaces each name once by `render(name, text before it)`. Values are never rescanned."""
    before, end = "", 0

    def replace(match: re.Match[str]) -> str:
        nonlocal before, end
        before += template[end : match.start()]
        end = match.end()
        if match[1] is None:
            before += "${"
            return "${"
        if not match[2]:
            raise ValueError('"${" is not closed; write "$${" for the characters themselves')
        text = render(match[1], before)
        before += HOLE
        return text

    return _PLACE.sub(replace, template)


def host_names(url: str) -> list[str]:
    return [name for name, before in places(url) if chooses_host(before)]


def chooses_host(before: str) -> bool:
    """Tells whether a value after this start of a URL can change its scheme, host or port."""
    return not re.search(r"[/?#]", before.split("://", 1)[-1])
