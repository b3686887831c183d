"""Says which versions of nats-server are safe. It loads no library, as every command imports it."""

import re

from tidegate.basics.errors import CannotStart

OLDEST_VERSION = "2.15.1"


def parse_version(text: str) -> tuple[int, ...]:
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def is_new_enough(version: tuple[int, ...]) -> bool:
    return version >= parse_version(OLDEST_VERSION)


def check_version(version: tuple[int, ...]) -> None:
    if not is_new_enough(version):
        raise CannotStart(
            f"nats-server {'.'.join(map(str, version))} is too old: Tidegate needs "
            f"{OLDEST_VERSION} or later, because older ones can acknowledge a write that their "
            "disk has refused, and so lose an accepted trigger"
        )
