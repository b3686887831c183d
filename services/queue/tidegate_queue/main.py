"""Puts the queue service together."""

from tidegate.service import Service
from tidegate_queue.stopped_flows import StoppedFlows


async def work(service: Service) -> None:
    service.when_ready(StoppedFlows(service.log, service.catalog).run_forever)
    await service.stopping.wait()
