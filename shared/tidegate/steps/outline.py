"""Works out once for each flow what its cycles need to know of every step."""

import hashlib
from typing import NamedTuple

from tidegate.project.definitions import Flow, Step


class OutlinedStep(NamedTuple):
    step: Step
    identity: str
    # This stands for the identity in an Idempotency-Key, which must be short and give no URL away.
    digest: str
    journalled: bool

    def idempotency_key(self, first_id: str, flow: str) -> str:
        return f"{first_id}-{flow}-{self.digest}"


class Outline:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.identities = flow.identities
        self.steps = [
            OutlinedStep(step, identity, _digest(identity), flow.journals(step))
            for step, identity in zip(flow.steps, self.identities, strict=True)
        ]
        # Each pause has its number here, by its identity.
        self.pauses = {k.identity: n for n, k in enumerate(self.steps, 1) if k.step.is_pause}


def _digest(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
