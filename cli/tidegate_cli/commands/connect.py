"""Gives client commands their API client."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from tidegate_cli.up import discovery

if TYPE_CHECKING:
    from tidegate.client import Client


def client(project: Path | None = None) -> "Client":
    from tidegate.client import Client

    url, own = os.environ.get("TIDEGATE_URL"), os.environ.get("TIDEGATE_TOKEN", "").strip()
    token = own or os.environ.get("TIDEGATE_ADMIN_TOKEN")
    if not url:
        running = discovery.find(project)
        return Client(running.url, own or running.token)
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    token = token or next((r.token for r in discovery.all_running() if r.url == url), None)
    if not token:
        raise discovery.NotFound(
            "TIDEGATE_URL is set, so TIDEGATE_ADMIN_TOKEN or TIDEGATE_TOKEN must be too"
        )
    return Client(url, token.strip())


def local_project() -> tuple[Path, Path | None]:
    """Returns the folder of the project that the client reaches, and its `up`'s --env-file."""
    if not os.environ.get("TIDEGATE_URL"):
        running = discovery.find(None)
        return Path(running.project), Path(running.env_file) if running.env_file else None
    return discovery.project_around() or Path(), None
