"""How long a developer waits: for a saved change, for `try`, and for a flow in a test."""

import statistics
import time

from benchmarks import contenders
from tests.harness import ROOT
from tests.harness.stack import flow
from tidegate import testing

_TIMES = 10
_ORDER = {
    "json": {"id": 1, "customer": {"id": 7}, "line_items": []},
    "headers": {"X-Shopify-Topic": "orders/create"},
    "variables": {"erp_key": "key"},
}


def _median_ms(work):
    took = []
    for number in range(_TIMES):
        began = time.perf_counter()
        work(number)
        took.append(1000 * (time.perf_counter() - began))
    return statistics.median(took)


def dev_loop(_seconds):
    toml = flow("f", 'result = "${steps.v}"', steps='[{ name = "v", python = "own:version" }]')
    with contenders.project(toml) as stack:

        def save(number):
            (stack.folder / "own.py").write_text(f"def version(ctx):\n    return {number}\n")

        def until_live(number):
            save(number)
            while stack.settled(stack.send("f"))["result"] != number:
                time.sleep(0.05)

        def run_flow(_):
            done = testing.run_flow("send_order", ROOT / "examples/shopify_to_erp", **_ORDER)
            assert done.status == "SUCCESS"

        save(-1)
        figures = {
            "`try`, from start to exit (ms)": _median_ms(lambda _: stack.cli("try", "f")),
            "`run_flow` of three HTTP steps (ms)": _median_ms(run_flow),
        }
        stack.up("--watch")
        return figures | {"from a save until the new code has run (ms)": _median_ms(until_live)}
