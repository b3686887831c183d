"""Chooses the proxy, if any, that the environment names for a URL."""

import re
from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from yarl import URL

from tidegate.steps.errors import StepFailed

# A NO_PROXY entry is a host or network with an optional scheme and port. Bare IPv6 does not match.
_ENTRY = re.compile(r"(?:(\w+)://)?(\[.*\]|[^:]*)(?::([0-9]+))?")


class Proxy(NamedTuple):
    setting: str
    url: URL

    def __str__(self) -> str:
        """Names the proxy by its origin, so that its password stays out of messages."""
        return f"the proxy {self.url.origin()} of {self.setting}"


class Proxies:
    def __init__(self, environment: Mapping[str, str]) -> None:
        def setting(name: str) -> tuple[str, str]:
            name = name if name in environment else name.upper()
            return name, environment.get(name, "").strip()

        self._settings = {kind: setting(f"{kind}_proxy") for kind in ("http", "https", "all")}
        self._exempt = setting("no_proxy")[1].lower().replace(",", " ").split()

    def choose(self, url: URL) -> Proxy | None:
        """A setting that cannot be used fails only the requests that it applies to."""
        name, value = self._settings[url.scheme if self._settings[url.scheme][1] else "all"]
        if not value or any(_covers(entry, url) for entry in self._exempt):
            return None
        try:
            proxy = URL(value if "://" in value else f"http://{value}")
        except ValueError:
            proxy = URL()
        if not proxy.raw_host:
            raise StepFailed(f"{name} is not a proxy's URL such as http://proxy.example.com:3128")
        if proxy.scheme not in ("http", "https"):
            raise StepFailed(
                f"{name} names a {proxy.scheme} proxy, and HTTP steps use only http and https "
                f"proxies; set {url.scheme.upper()}_PROXY to one, or add {url.raw_host} to NO_PROXY"
            )
        return Proxy(name, proxy)


def _covers(entry: str, url: URL) -> bool:
    match = _ENTRY.fullmatch(entry)
    scheme, pattern, port = match.groups() if match else (None, entry, None)
    if scheme not in (None, "all", url.scheme) or port not in (None, str(url.port)):
        return False
    host = (url.raw_host or "").rstrip(".")
    try:
        return ip_address(host) in ip_network(pattern.strip("[]"), strict=False)
    except ValueError:
        return pattern == "*" or f".{host}".endswith(f".{pattern.strip('*.')}")
