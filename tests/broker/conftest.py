import asyncio

import nats
import pytest

from tidegate.service.connection import Connection
from tidegate.service.settings import Settings


@pytest.fixture
async def log(broker, tmp_path):
    settings = Settings(broker.url, tmp_path, tmp_path, nats_monitor=broker.monitor)
    connection = Connection("test", settings)
    await connection.open(lambda: nats.connect(**connection.options))
    client = connection.log.client
    watching = asyncio.create_task(connection.watch())
    yield connection.log
    watching.cancel()
    await client.close()
