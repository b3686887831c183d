"""Counts the requests that this gateway has accepted and refused."""

from functools import lru_cache

from prometheus_client import Counter

from tidegate.service.metrics import registry

_accepted = Counter(
    "tidegate_accepted", "Stored triggers, by webhook or flow.", ["kind", "name"], registry=registry
)
refused = Counter(
    "tidegate_refused", "Refused requests.", ["kind", "name", "status"], registry=registry
)


@lru_cache(maxsize=4096)
def accepted(kind: str, name: str | None) -> Counter:
    return _accepted.labels(kind, name)
