"""Puts the scheduler together."""

from tidegate.service import Service
from tidegate_scheduler.delays import Delays


async def work(service: Service) -> None:
    delays = Delays(service.log, service.catalog)
    service.when_ready(delays.learn)
    service.when_ready(delays.release_forever)
    await service.stopping.wait()
