"""Runners with separate data folders, which know of each other only through heartbeats."""

import signal
import time

import psutil

from tests.harness.senders import Senders, check_promises
from tests.harness.stack import alive, flow
from tests.harness.waiting import until


def two_runners(stack, broker):
    stack.serve_all(broker, services=("gateway", "queue"))
    runners = [stack.serve("runner", broker, "--data", stack.folder / name) for name in "ab"]
    return {runner.pid: runner for runner in runners}


def send_until_both_have_run(stack, flows, body=None):
    """A runner keeps a lane while work keeps coming, so each burst is left to finish."""

    def both_have_run():
        ids = [stack.send(name, body) for name in flows]
        assert {stack.settled(i)["status"] for i in ids} == {"SUCCESS"}
        return len({psutil.Process(start["pid"]).ppid() for start in stack.journal("start")}) == 2

    until(both_have_run, 60)


def test_competing_runners_keep_the_order_and_one_takes_over_from_the_other(project, broker):
    stack = project(flow("orders"))
    runners = two_runners(stack, broker)
    send_until_both_have_run(stack, ["orders"] * 5)
    with Senders(stack.url, "orders") as senders:
        (stack.folder / "hold").touch()
        slow = stack.send("orders", {"do": "hang", "while": "hold"})
        worker = until(lambda: stack.journal("start", id=slow))[0]["pid"]
    runners[psutil.Process(worker).ppid()].kill()
    killed = time.time()
    until(lambda: not alive(worker))
    (stack.folder / "hold").unlink()

    assert stack.settled(slow)["status"] == "SUCCESS"
    assert stack.journal("start", id=slow)[1]["time"] > killed + 10
    finished = check_promises(stack, broker.url, "orders", senders)
    assert len({run["runner"] for run in finished}) == 2


def test_a_frozen_runner_is_fenced_off_and_its_step_dies_before_the_takeover(project, broker):
    stack = project(flow("orders"))
    runners = two_runners(stack, broker)
    (stack.folder / "hold").touch()
    trigger = stack.send("orders", {"do": "hang", "while": "hold"})
    worker = until(lambda: stack.journal("start"))[0]["pid"]
    frozen = runners.pop(psutil.Process(worker).ppid())
    frozen.send_signal(signal.SIGSTOP)

    until(lambda: not alive(worker))
    assert len(stack.journal("start")) == 1
    until(lambda: len(stack.journal("start")) == 2)
    frozen.send_signal(signal.SIGCONT)
    (stack.folder / "hold").unlink()
    assert stack.settled(trigger)["status"] == "SUCCESS"

    other = runners.popitem()[1]
    other.terminate()
    assert other.wait(15) == 0
    assert stack.settled(stack.send("orders"))["status"] == "SUCCESS"
    statuses = [run["status"] for run in stack.get("runs")["items"]]
    assert statuses == ["SUCCESS", "SUCCESS", "CANCELLED"]


def test_a_runner_that_has_just_started_is_not_taken_for_dead(project, broker):
    stack = project("".join(flow(f"f{n}") for n in range(4)))
    stack.serve_all(broker, services=("gateway", "runner"))
    # Until then the first runner takes no one for dead.
    stack.settled(stack.send("f0", {"sleep": 12.5}))
    stack.serve("runner", broker, "--data", stack.folder / "newcomer")
    send_until_both_have_run(stack, [f"f{n}" for n in range(4)] * 2, {"sleep": 0.1})
    assert not stack.get("runs", status="CANCELLED")["items"]


def test_a_cancel_holds_although_the_runner_has_died(project, broker):
    stack = project(flow("orders"))
    runner = stack.serve_all(broker, services=("gateway", "runner"))["runner"]
    trigger = stack.send("orders", {"do": "hang"})
    run = stack.running(trigger)
    runner.kill()
    stack.post(f"runs/{run}/cancel")
    stack.serve("runner", broker)
    assert stack.settled(trigger)["status"] == "CANCELLED"
