"""Holds what all lanes of a runner share."""

import asyncio

from tidegate.service.life_cycle import Service
from tidegate_runner.engine.runs import Cause
from tidegate_runner.lanes.alarms import Alarms
from tidegate_runner.lanes.child_flows import ChildFlows
from tidegate_runner.lanes.journals import Journals
from tidegate_runner.lanes.key_states import KeyStates
from tidegate_runner.lanes.quota import Quota
from tidegate_runner.masks import Masks
from tidegate_runner.pool.pool import Pool
from tidegate_runner.presence import Presence

# A starting runner reads every lane. Unlimited, that would delay heartbeats on the same connection.
_READS_AT_ONCE = 32


class Surroundings:
    def __init__(self, service: Service, presence: Presence, pool: Pool, masks: Masks) -> None:
        self.service = service
        self.log = service.log
        self.catalog = service.catalog
        self.presence = presence
        self.pool = pool
        self.masks = masks
        self.quota = Quota(service.log)
        self.alarms = Alarms(service.log, service.catalog)
        self.children = ChildFlows(service)
        self.journals = Journals(service.log, service.spawn)
        self.states = KeyStates(service)
        self.reading = asyncio.Semaphore(_READS_AT_ONCE)
        # These flows may have triggers that no webhook sent. For others, three reads are saved.
        self.with_own_triggers: set[str] = set()

    @property
    def may_start(self) -> bool:
        return self.presence.leased.is_set() and not self.service.stopping.is_set()

    def trouble_since(self, moment: float) -> Cause | None:
        """Gives a cause if the runner itself is shutting down or has lost its lease."""
        if not self.presence.held_since(moment):
            return Cause.LEASE_LOST
        return Cause.SHUTDOWN if self.service.stopping.is_set() else None
