"""Breaks a cluster under load, and checks the promises. It ends with 1 if one is broken."""

import argparse
import functools
import pickle
import shutil
import signal
import sys
import tempfile
from math import inf
from pathlib import Path

from chaos import breaks, checker, network, trial
from chaos.evidence import TIMED_OUT
from chaos.senders import RACE_SECONDS


def _races(evidence):
    """Counts the open waits whose first delivery came with the timeout, and those that it won."""
    raced = {
        wait.id
        for wait in evidence.waits
        if wait.deliveries and abs(wait.deliveries[0].sent - wait.timeout) <= RACE_SECONDS
        if any(stored < wait.timeout for stored in evidence.paused.get((wait.id, "paid"), []))
    }
    return len(raced), len(raced & {one.id for one in evidence.results if one.value != TIMED_OUT})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--triggers", type=int, default=500_000, help="to accept, at least")
    parser.add_argument(
        "--minutes", type=float, default=inf, help="after which the load ends anyway"
    )
    parser.add_argument(
        "--break", dest="broken_by", choices=breaks.ALL, help="patch a service to break a promise"
    )
    options = parser.parse_args()
    if why_not := network.isolate():
        print(f"Partitions and full disks are skipped, as they need namespaces: {why_not}")
    if not shutil.which("cc"):
        print("Clock steps are skipped, as they need a C compiler.")
    # So that the processes of the trial are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix=".bench-chaos-", dir=Path.cwd()))
    say = functools.partial(print, flush=True)
    evidence = trial.run(
        folder,
        options.seed,
        options.faults,
        options.triggers,
        say,
        options.broken_by,
        isolated=not why_not,
        minutes=options.minutes,
    )
    slowest = max((fault.recovery for fault in evidence.faults), default=0)
    say(f"Faults: {len(evidence.faults)}. Slowest recovery: {slowest:.1f} s.")
    say(f"Accepted: {len(evidence.accepted)}. Cycles that ran again: {len(evidence.repeats)}.")
    leads = sorted(lead for lead, _ in evidence.leads) or [0]
    usual, longest = (f"{1000 * leads[int(share * (len(leads) - 1))]:.0f}" for share in (0.999, 1))
    say(f"A key ran ahead of its stored outcomes by {usual} ms at p99.9, and {longest} ms at most.")
    again, (raced, won) = len(evidence.repeated_effects), _races(evidence)
    say(f"Steps to be done once: {len(evidence.effects) - again}. Done again: {again}.")
    say(f"Pauses: {len(evidence.paused)}. Deliveries at the timeout: {raced}, of which {won} won.")
    heard = len(set(evidence.heard))
    say(f"Counts emitted: {len(evidence.published)}. Heard by the topic's flow: {heard}.")
    if broken := checker.broken(evidence):
        for promise, found in broken.items():
            say(f"Promise {promise} is broken {len(found)} times:", *found[:5], sep="\n  ")
        (folder / "evidence.pickle").write_bytes(pickle.dumps(evidence))
        sys.exit(f"The logs are in {folder}")
    say("Every promise held.")
    shutil.rmtree(folder)


main()
