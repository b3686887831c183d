"""Where a process runs: on this machine's loopback, or in a network namespace."""

from typing import NamedTuple


class Host(NamedTuple):
    address: str = "127.0.0.1"
    # These words go before a command.
    prefix: tuple[str, ...] = ()


LOCAL = Host()
