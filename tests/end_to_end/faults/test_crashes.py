"""Promises 1, 2, 3 and 5, with each process killed under load."""

import os
import signal
import time

import pytest

from tests.harness.brokers import stored_events
from tests.harness.senders import Senders, check_promises
from tests.harness.stack import alive, flow
from tests.harness.waiting import until


@pytest.mark.parametrize(
    "victim", ["serve gateway", "serve runner", "serve queue", "nats-server", "projector"]
)
def test_killing_a_process_under_load_loses_and_reorders_nothing(project, victim):
    stack = project(flow("orders")).up()
    with Senders(stack.url, "orders") as senders:
        for _ in range(2):
            pid = stack.pid(victim)
            os.kill(pid, signal.SIGKILL)
            until(lambda pid=pid: stack.pid(victim) != pid)
            senders.more(60)
            assert stack.settled(senders.accepted[0][-1])["status"] == "SUCCESS"
    check_promises(stack, stack.nats, "orders", senders)


def test_up_starts_again_after_kill_9_and_leaves_no_orphans(project):
    stack = project(flow("orders")).up()
    with Senders(stack.url, "orders") as senders:
        until(lambda: stack.journal("end"))
        pids = [process.pid for process in stack.tree()]
        stack.stop(signal.SIGKILL)
        stack.up()
        assert not any(map(alive, pids))
        senders.more(60)
    check_promises(stack, stack.nats, "orders", senders)


def test_a_killed_runner_takes_its_steps_children_along_and_is_not_the_flows_error(project):
    stack = project(flow("orders")).up()
    hold = stack.folder / "hold"
    hold.touch()
    trigger = stack.send("orders", {"do": "hang_with_children", "while": "hold"})
    children = until(lambda: stack.journal("children"))[0]["pids"]
    run, worker = stack.running(trigger), stack.journal("start")[0]["pid"]

    os.kill(stack.pid("serve runner"), signal.SIGKILL)
    killed = time.time()
    until(lambda: not any(map(alive, [worker, *children])), 5)
    hold.unlink()

    assert stack.settled(trigger)["status"] == "SUCCESS"
    again = stack.journal("start")[1]
    assert (again["id"], again["attempt"]) == (trigger, 1)
    assert again["time"] - killed < 15
    crashed = stack.get(f"runs/{run}")
    assert (crashed["status"], crashed["reason"]) == ("CANCELLED", "the runner died")


def test_the_stop_of_a_flow_is_recorded_by_a_queue_service_that_was_down(project, broker):
    stack = project(flow("orders"))
    stack.serve_all(broker, services=("gateway", "runner"))
    failing, later = stack.send("orders", {"do": "fail"}), stack.send("orders")
    assert stack.settled(failing)["lastError"]
    assert stack.settled(later)["status"] == "QUEUED"
    assert not stored_events(broker.url, "TIDEGATE_DEFINITIONS", "FlowDeactivated")

    stack.serve("queue", broker), stack.serve("queue", broker)
    events = until(lambda: stored_events(broker.url, "TIDEGATE_DEFINITIONS", "FlowDeactivated"))
    assert [(e["source"], e["data"]["triggerId"]) for e in events] == [("/tidegate/queue", failing)]
    assert len(stack.journal("start")) == 1
