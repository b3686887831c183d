"""Reads the origins that a webhook lists in `cors`."""

import re
from functools import lru_cache

ANY = "*"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


@lru_cache(maxsize=1024)
def as_browsers_send(text: str) -> str:
    """Raises ValueError if the text is no origin."""
    if text == ANY:
        return text
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise ValueError(f'"{text}" must be like "https://shop.example.com", with no path, or "*"')
    scheme, host, port = match.groups()
    own_port = f":{port}" if port not in (None, _DEFAULT_PORTS.get(scheme)) else ""
    return f"{scheme}://{host.encode('idna').decode()}{own_port}"
