"""Secrets that come about in a worker, such as OAuth tokens. The runner's mask cannot know them."""

from tidegate.project import secrets

_MOST = 1000
# The spellings of each secret. The secret that was used last comes last.
_known: dict[str, list[str]] = {}


def note(secret: str) -> None:
    spellings = _known.pop(secret, None)
    _known[secret] = spellings or sorted(secrets.spellings(secret), key=len, reverse=True)
    if len(_known) > _MOST:
        del _known[next(iter(_known))]


def mask(text: str) -> str:
    # A copy, because steps also print from other threads.
    for spellings in list(_known.values()):
        for spelling in spellings:
            text = text.replace(spelling, secrets.MASK)
    return text
