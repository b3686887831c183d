"""Starts the scheduler's jobs: storing ticks, and bringing delayed and paused triggers back."""

from tidegate.service.life_cycle import Service
from tidegate_scheduler.delays import Delays
from tidegate_scheduler.ticks import Ticks
from tidegate_scheduler.wakes import Wakes


def set_up(service: Service) -> None:
    delays = Delays(service.log, service.catalog)
    ticks = Ticks(service.log, service.catalog)
    wakes = Wakes(service)
    service.catalog.on_change = ticks.on_catalog
    service.when_ready(ticks.run_forever)
    service.when_ready(ticks.heed_clock_forever)
    service.when_ready(delays.learn)
    service.when_ready(delays.release_forever)
    for job in (wakes.follow_pauses, wakes.wake_forever, wakes.tidy_forever):
        service.when_ready(job)
