"""Masks secrets that arise in a worker, such as OAuth tokens, which the runner cannot know."""

from tidegate.project import secrets

_MOST = 1000
# This maps each secret to its spellings, with the most recently used secret last.
_known: dict[str, list[str]] = {}


def note(secret: str) -> None:
    spellings = _known.pop(secret, None)
    _known[secret] = spellings or sorted(set(secrets.spellings(secret)), key=len, reverse=True)
    if len(_known) > _MOST:
        del _known[next(iter(_known))]


def spellings() -> list[str]:
    # The loop goes over a copy, because steps also print from other threads.
    return [spelling for some in list(_known.values()) for spelling in some]


def mask(text: str) -> str:
    for spelling in spellings():
        text = text.replace(spelling, secrets.MASK)
    return text
