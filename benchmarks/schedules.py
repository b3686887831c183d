"""10,000 scheduled flows."""

import time
from datetime import UTC, datetime, timedelta

import psutil

from benchmarks import contenders
from benchmarks.footprint import cpu_percent, pss_mib
from benchmarks.requests import percentile
from tests.harness.brokers import stored_events

FLOWS = 10_000


def _flows(schedule):
    return "".join(
        f"[flows.f{n}]\nsteps = {contenders.NOTHING}\nschedule = {{ {schedule(n)} }}\n"
        for n in range(FLOWS)
    )


def _lateness(spread_seconds, wait_seconds):
    """From each instant to the broker's own time of storing, in ms, while the runner works."""
    with contenders.project("") as stack:
        stack.up()
        first = datetime.now(UTC) + timedelta(seconds=12)

        def schedule(n):
            due = first + timedelta(seconds=n * spread_seconds // FLOWS)
            return f'every = "1m", next_run = "{due.isoformat()}"'

        stack.apply(_flows(schedule))
        assert datetime.now(UTC) < first - timedelta(seconds=2)
        time.sleep((first - datetime.now(UTC)).total_seconds() + wait_seconds)
        stack.apply("", "--force")
        ticks = stored_events(stack.nats, "TIDEGATE_TRIGGERS", "RunDue")
        assert len({tick["data"]["flow"] for tick in ticks}) == FLOWS
        due = [datetime.fromisoformat(tick["data"]["dueAt"]) for tick in ticks]
        return [1000 * (t["storedAt"] - d).total_seconds() for t, d in zip(ticks, due, strict=True)]


def schedules(seconds):
    with contenders.project("") as stack:
        stack.up()
        stack.write(
            _flows(
                lambda n: (
                    f'cron = "{n % 60} {(datetime.now(UTC).hour + 2 + n // 60 % 20) % 24} * * *"'
                )
            )
        )
        began = time.monotonic()
        stack.cli("apply")
        applied = time.monotonic() - began
        time.sleep(10)
        scheduler = [psutil.Process(stack.pid("serve scheduler"))]
        idle = {
            "apply (s)": applied,
            "idle scheduler's CPU (% of a core)": cpu_percent(scheduler, seconds),
            "idle scheduler's memory (MiB PSS)": pss_mib(scheduler),
        }
    return idle | {
        "spread over each minute: RunDue's lateness, p99 (ms)": percentile(_lateness(60, 75), 99),
        "all at once: the last RunDue's lateness (s)": max(_lateness(0, 10)) / 1000,
    }
