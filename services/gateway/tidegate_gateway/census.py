"""Asks every running process for its metrics."""

import asyncio
import contextlib

import msgspec
import nats.errors

from tidegate import subjects
from tidegate.answers import Unavailable
from tidegate.log import Log
from tidegate.metrics import Report
from tidegate.settings import SERVICES

# No one knows how many will answer: so long for a missing service, so long for one more replica.
_PATIENCE, _QUIET = 1.5, 0.1


async def take(log: Log) -> list[Report]:
    reports: list[Report] = []
    try:
        client = log.client
        inbox = await client.subscribe(client.new_inbox())
        try:
            await client.publish(subjects.CENSUS, reply=inbox.subject)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while True:
                        complete = {report.service for report in reports} >= set(SERVICES)
                        answer = await inbox.next_msg(_QUIET if complete else _PATIENCE)
                        reports.append(msgspec.msgpack.decode(answer.data, type=Report))
        finally:
            await inbox.unsubscribe()
    except nats.errors.Error as error:
        raise Unavailable(str(error)) from error
    return reports
