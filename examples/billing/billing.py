"""Keeps a ledger of Tidegate's runs. It needs FastStream and nothing of Tidegate."""

import asyncio
import json
import os
import sqlite3
from datetime import datetime

from faststream import AckPolicy, FastStream
from faststream.nats import ConsumerConfig, JStream, NatsBroker, NatsMessage, PullSub

ledger = sqlite3.connect(os.environ.get("BILLING_LEDGER", "ledger.sqlite"))
ledger.execute("CREATE TABLE IF NOT EXISTS runs (id PRIMARY KEY, flow, status, cycles, seconds)")

broker = NatsBroker(os.environ["BILLING_NATS"])
app = FastStream(broker)


@broker.subscriber(
    "tidegate.runs.>",
    stream=JStream("TIDEGATE_RUNS", declare=False),
    # The broker keeps a durable consumer's place while this service is down.
    durable="billing",
    pull_sub=PullSub(batch_size=50),
    config=ConsumerConfig(ack_wait=5),
    # Acknowledged only after the commit, so a crash repeats an event and never drops one.
    ack_policy=AckPolicy.NACK_ON_ERROR,
    no_reply=True,
)
async def count(message: NatsMessage) -> None:
    event = json.loads(message.body)
    if event["type"] != "RunFinished":
        return
    run = event["data"]
    took = datetime.fromisoformat(run["finishedAt"]) - datetime.fromisoformat(run["startedAt"])
    with ledger:
        # The key makes a repeat harmless.
        ledger.execute(
            "INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?)",
            (run["runId"], run["flow"], run["status"], len(run["triggers"]), took.total_seconds()),
        )


if __name__ == "__main__":
    asyncio.run(app.run())
