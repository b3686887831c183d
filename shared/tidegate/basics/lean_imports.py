"""Loads a service's libraries without the optional packages that they would otherwise take along.

That saves each of an installation's six long-lived processes about 10 MiB.
"""

import importlib
import re
import sys


def load(broker_url: str) -> None:
    """Call it before anything else imports them."""
    # structlog needs rich only for tracebacks that are switched off, and nats-py aiohttp only for
    # WebSockets.
    hidden = {
        "rich",
        *(() if re.search("wss?://", broker_url) else ["aiohttp"]),
    } - sys.modules.keys()
    # An import of a name that stands for None fails, as if the package were not installed.
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        for library in ("nats", "structlog"):
            importlib.import_module(library)
    finally:
        for name in hidden:
            del sys.modules[name]
