"""Keeps a ledger of imported orders. It needs FastStream and nothing of Tidegate."""

import asyncio
import json
import os
import sqlite3

from faststream import AckPolicy, FastStream
from faststream.nats import ConsumerConfig, JStream, NatsBroker, NatsMessage, PullSub

ledger = sqlite3.connect(os.environ.get("BILLING_LEDGER", "ledger.sqlite"))
ledger.execute("CREATE TABLE IF NOT EXISTS charges (event PRIMARY KEY, order_number)")

broker = NatsBroker(os.environ["BILLING_NATS"])
app = FastStream(broker)


@broker.subscriber(
    "tidegate.topics.order_imported",
    stream=JStream("TIDEGATE_TRIGGERS", declare=False),
    # The broker keeps a durable consumer's place while this service is down.
    durable="billing",
    # FastStream handles the events of one fetch at once, which would mix up their order.
    pull_sub=PullSub(batch_size=1),
    config=ConsumerConfig(ack_wait=5),
    # Acknowledged only after the commit, so a crash repeats an event and never drops one.
    ack_policy=AckPolicy.NACK_ON_ERROR,
    no_reply=True,
)
async def charge(message: NatsMessage) -> None:
    event = json.loads(message.body)
    with ledger:
        # The key makes a repeat harmless.
        ledger.execute(
            "INSERT OR IGNORE INTO charges VALUES (?, ?)", (event["id"], event["data"]["order"])
        )


if __name__ == "__main__":
    asyncio.run(app.run())
