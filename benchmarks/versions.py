"""This checkout beside another one, to see whether a change has made plain flows slower."""

import itertools
from functools import partial

from benchmarks import contenders
from benchmarks.concurrency import IN_FLIGHT, keyed, under_load
from benchmarks.slow_server import slow_server
from benchmarks.throughput import end_to_end
from tests.harness.stack import TIDEGATE


def python_of(checkout):
    return checkout.absolute() / ".venv" / "bin" / "python"


def _one_flow(command, seconds):
    return end_to_end(contenders.tidegate(command=command), seconds)


def _async_step(command, seconds):
    return under_load(keyed("wait", IN_FLIGHT, command=command), seconds)[0]


def _http_step(command, seconds):
    with slow_server() as url:
        return under_load(keyed(url, IN_FLIGHT, command=command), seconds)[0]


def _round(measure, orders, seconds):
    rates = {name: measure(command, seconds) for name, command in next(orders)}
    return {
        "this checkout (triggers/s)": rates["this"],
        "the other one (triggers/s)": rates["other"],
        "ratio": rates["this"] / rates["other"],
    }


def benchmarks(checkout):
    """The two take turns at going first."""
    both = [("this", TIDEGATE), ("other", [python_of(checkout), *TIDEGATE[1:]])]
    rows = {"end to end": _one_flow, "async-step": _async_step, "http-step": _http_step}
    return {
        name: partial(_round, measure, itertools.cycle([both, both[::-1]]))
        for name, measure in rows.items()
    }
