"""Starts the scheduler's jobs: storing ticks and releasing delayed triggers."""

from tidegate.service.life_cycle import Service
from tidegate_scheduler.delays import Delays
from tidegate_scheduler.ticks import Ticks


def set_up(service: Service) -> None:
    delays = Delays(service.log, service.catalog)
    ticks = Ticks(service.log, service.catalog)
    service.catalog.on_change = ticks.on_catalog
    service.when_ready(ticks.run_forever)
    service.when_ready(ticks.heed_clock_forever)
    service.when_ready(delays.learn)
    service.when_ready(delays.release_forever)
