"""Gives client commands their API client."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tidegate.replies import ApiError
from tidegate_cli.up import discovery

if TYPE_CHECKING:
    from tidegate.client import Client

T = TypeVar("T")
_PATIENCE = 60


def client(project: Path | None = None) -> "Client":
    from tidegate.client import Client

    url, token = os.environ.get("TIDEGATE_URL"), os.environ.get("TIDEGATE_ADMIN_TOKEN")
    if not url:
        running = discovery.find(project)
        return Client(running.url, running.token)
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    token = token or next((r.token for r in discovery.all_running() if r.url == url), None)
    if not token:
        raise discovery.NotFound("TIDEGATE_URL is set, so TIDEGATE_ADMIN_TOKEN must be too")
    return Client(url, token.strip())


def patiently(call: Callable[[], T]) -> T:
    """Repeats a read while the gateway or the broker restarts."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return call()
        except ApiError as error:
            if error.status not in (0, 503) or time.monotonic() > deadline:
                raise
            time.sleep(0.5)
