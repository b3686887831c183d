"""What this gateway has accepted and refused."""

from prometheus_client import Counter

from tidegate.metrics import registry

accepted = Counter(
    "tidegate_accepted", "Stored triggers, by webhook or flow.", ["kind", "name"], registry=registry
)
refused = Counter(
    "tidegate_refused", "Refused requests.", ["kind", "name", "status"], registry=registry
)
