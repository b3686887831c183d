"""Runs the benchmarks and prints the median of each figure, with every round beside it."""

import argparse
import shutil
import statistics
import sys

from benchmarks import (
    clients,
    endurance,
    footprint,
    readers,
    requests,
    scale,
    schedules,
    senders,
    throughput,
)

BENCHMARKS = {
    "spine": throughput.spine,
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
    "retention": senders.retention,
    "history": readers.history,
    "feed": readers.feed,
    "clients": clients.clients,
}


def _shown(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(BENCHMARKS)}; default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10, help="of load in each round")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if missing := [tool for tool in ("wrk", "redis-server", "strace") if not shutil.which(tool)]:
        sys.exit(f"The benchmarks need these programs: apt-get install {' '.join(missing)}")
    for name in options.names or BENCHMARKS:
        rounds = [BENCHMARKS[name](options.seconds) for _ in range(options.rounds)]
        print(name)
        for figure in rounds[0]:
            values = [figures[figure] for figures in rounds]
            median, each = _shown(statistics.median(values)), ", ".join(map(_shown, values))
            print(f"  {figure:<66}{median:>9}   ({each})", flush=True)


main()
