"""Keeps callers from steering an HTTP step into the private network."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from tidegate.steps.errors import StepFailed

Resolver = Callable[[str], Awaitable[list[str]]]
# In these IPv6 ranges, the last 32 bits are the IPv4 address at which the packet ends up.
_CARRY_IPV4 = [ip_network(n) for n in ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96", "::/96")]
_LOCAL_TRANSLATION = ip_network("64:ff9b:1::/48")


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.is_site_local or address in _LOCAL_TRANSLATION:
            return False
        if any(address in network for network in _CARRY_IPV4):
            address = IPv4Address(address.packed[-4:])
        else:
            address = address.sixtofour or address
    return address.is_global and not address.is_multicast


async def public_addresses(host: str, resolver: Resolver) -> list[str]:
    """The step connects to these very addresses: a second look-up could answer differently."""
    addresses = await resolver(host)
    if not all(map(is_public, addresses)):
        raise StepFailed(
            f"{host} is a private, loopback or link-local address, and a caller chose it; "
            "allow_private = true permits that"
        )
    return addresses


def check_allowed(host: str, allowed: list[str]) -> None:
    if allowed and not any(fnmatchcase(host.rstrip("."), p.lower()) for p in allowed):
        raise StepFailed(f"{host} is not in allow_hosts")
