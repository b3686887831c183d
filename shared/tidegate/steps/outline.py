"""Works out once for each flow what its cycles need to know of every step."""

import hashlib
from typing import NamedTuple

from tidegate.project.definitions import Flow, Step


class Known(NamedTuple):
    step: Step
    identity: str
    # This stands for the identity in an Idempotency-Key, which must be short and give no URL away.
    digest: str
    journalled: bool

    @property
    def only_reads(self) -> bool:
        """Such a step is better repeated than recalled without its reply's body."""
        return _is_read(self.step) and not self.step.once


class Outline:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.identities = flow.identities
        self.steps = [
            Known(step, identity, _digest(identity), _is_journalled(step, flow))
            for step, identity in zip(flow.steps, self.identities, strict=True)
        ]
        # Each pause has its number here, by its identity.
        self.pauses = {k.identity: n for n, k in enumerate(self.steps, 1) if k.step.is_pause}


def _digest(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _is_journalled(step: Step, flow: Flow) -> bool:
    if step.once is not None:
        return step.once
    return flow.auto_commit or bool(step.flow or (step.http and not _is_read(step)))


def _is_read(step: Step) -> bool:
    return step.http is not None and step.http.method.upper() in ("GET", "HEAD")
