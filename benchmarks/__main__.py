"""Runs the benchmarks and prints the median of each figure, with every round beside it."""

import argparse
import functools
import resource
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks import (
    clients,
    concurrency,
    developing,
    endurance,
    finding,
    footprint,
    pauses,
    readers,
    requests,
    scale,
    schedules,
    senders,
    throughput,
    topics,
    versions,
)

BENCHMARKS = {
    "spine": throughput.spine,
    "variations": throughput.variations,
    "async-step": concurrency.async_step,
    "http-step": concurrency.http_step,
    "three-steps": concurrency.three_steps,
    "sync-step": concurrency.sync_step,
    "steady": concurrency.steady,
    "steady-empty": concurrency.steady_empty,
    "held-key": concurrency.held_key,
    "paused": pauses.paused,
    "emit-and-state": topics.emit_and_state,
    "many-events": topics.many_events,
    "posted-events": topics.posted_events,
    "subscriber": topics.subscriber,
    "many-states": topics.many_states,
    "batches": topics.batches,
    "sustained": endurance.sustained,
    "overload": endurance.overload,
    "stored": scale.stored,
    "flows": scale.flows,
    "cluster": scale.cluster,
    "idle": footprint.idle,
    "uploads": requests.uploads,
    "polling": requests.polling,
    "schedules": schedules.schedules,
    "signed": senders.signed,
    "keys": senders.dedupe_memory,
    "lanes": senders.lanes,
    "replies": senders.replies,
    "soak": endurance.soak,
    "log-size": endurance.log_size,
    "history": finding.history,
    "label-cost": finding.label_cost,
    "feed": readers.feed,
    "dev-loop": developing.dev_loop,
    "clients": clients.clients,
}


def _shown(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(BENCHMARKS)}; default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10, help="of load in each round")
    parser.add_argument(
        "--backlog", type=int, default=concurrency.BACKLOG, help="triggers behind the held key"
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="CHECKOUT",
        help="only compare with the code in another checkout, which has its own .venv",
    )
    options = parser.parse_args()
    if options.against and options.names:
        parser.error("--against has its own benchmarks, so name none")
    if options.against and not versions.python_of(options.against).exists():
        parser.error(f"{options.against} has no .venv; run scripts/setup there")
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if missing := [tool for tool in ("wrk", "redis-server", "strace") if not shutil.which(tool)]:
        sys.exit(f"The benchmarks need these programs: apt-get install {' '.join(missing)}")
    # A thousand requests in flight need more open files than many systems allow by default.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    held_key = functools.partial(concurrency.held_key, backlog=options.backlog)
    benchmarks = BENCHMARKS | {"held-key": held_key}
    if options.against:
        benchmarks = versions.benchmarks(options.against)
    for name in options.names or benchmarks:
        rounds = [benchmarks[name](options.seconds) for _ in range(options.rounds)]
        print(name)
        for figure in rounds[0]:
            values = [figures[figure] for figures in rounds]
            median, each = _shown(statistics.median(values)), ", ".join(map(_shown, values))
            print(f"  {figure:<66}{median:>9}   ({each})", flush=True)


main()
