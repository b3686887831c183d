"""Files that a failing disk has damaged, and events that make no sense."""

import contextlib
import json
import os
import signal

import pytest

from tests.harness.brokers import LocalBroker, on_broker, stored_events
from tests.harness.stack import Api, alive, flow
from tests.harness.waiting import free_port, until
from tidegate.store import streams


def last_block(store, stream=streams.TRIGGERS):
    return max(store.glob(f"jetstream/*/streams/{stream}/msgs/*.blk"))


def cut(block):
    os.truncate(block, block.stat().st_size - 4096)


def flip(block):
    content = bytearray(block.read_bytes())
    content[len(content) // 2] ^= 1
    block.write_bytes(content)


def halt(stack, number=signal.SIGKILL):
    pids = [process.pid for process in stack.tree()]
    stack.stop(number)
    until(lambda: not any(map(alive, pids)))


def all_run(stack, count=20):
    sent = [stack.send("orders") for _ in range(count)]
    assert {stack.settled(one)["status"] for one in sent} == {"SUCCESS"}
    assert [start["id"] for start in stack.journal("start")][-count:] == sent


def test_new_triggers_run_after_the_end_of_the_log_was_cut_off(project):
    stack = project(flow("orders")).up()
    all_run(stack, 40)
    halt(stack)
    cut(last_block(stack.data / "broker/store"))
    # The log alone must be enough.
    for file in (stack.data / "projection").iterdir():
        file.unlink()
    all_run(stack.up())
    assert "a damaged store lost" in stack.findings()
    assert "had not run" not in stack.findings()


@pytest.mark.parametrize(
    ("damage", "stop"), [(cut, signal.SIGKILL), (flip, signal.SIGKILL), (flip, signal.SIGINT)]
)
def test_waiting_triggers_that_were_lost_are_named(project, damage, stop):
    stack = project(flow("orders")).up()
    stack.post("flows/orders/deactivate")
    sent = [stack.send("orders") for _ in range(40)]
    stack.get(f"triggers/{sent[-1]}")
    halt(stack, stop)
    damage(last_block(stack.data / "broker/store"))
    stack.up().post("flows/orders/activate")
    all_run(stack)
    lost = [one for one in sent if not stack.journal("start", id=one)]
    assert lost
    until(lambda: f"{len(lost)} triggers had not run: {lost[0]}" in stack.findings())
    assert all(one in stack.output() for one in lost)
    assert stack.admin("GET", f"triggers/{lost[0]}").status_code == 410
    assert stack.get("flows/orders")["waiting"] == 0


def named_as_lost(stack):
    events = (event["data"] for event in stored_events(stack.nats, streams.RUNS))
    return {one["id"] for data in events if "noticedAt" in data for one in data.get("triggers", ())}


def test_only_unrun_triggers_are_listed_and_the_list_survives_a_second_damage(project):
    stack = project(flow("orders")).up()
    all_run(stack, 20)
    stack.post("flows/orders/deactivate")
    waiting = {stack.send("orders") for _ in range(5)}
    stack.get(f"triggers/{max(waiting)}")
    halt(stack)
    os.truncate(last_block(stack.data / "broker/store"), 1000)
    stack.up()
    until(lambda: "5 triggers had not run" in stack.findings())
    assert named_as_lost(stack) == waiting

    halt(stack)
    cut(last_block(stack.data / "broker/store", streams.RUNS))
    stack.up()
    until(lambda: named_as_lost(stack) == waiting)
    until(lambda: stack.admin("GET", f"triggers/{min(waiting)}").status_code == 410)


def test_a_lost_discard_is_reported(project):
    stack = project(flow("orders")).up()
    stack.post("flows/orders/deactivate")
    stack.cli("discard", stack.send("orders"))
    halt(stack)
    block = last_block(stack.data / "broker/store", streams.DEFINITIONS)
    os.truncate(block, block.stat().st_size - 50)
    stack.up()
    until(lambda: "of TIDEGATE_DEFINITIONS" in stack.findings())


def test_services_that_outlive_the_broker_notice_what_it_has_lost(project, tmp_path):
    with contextlib.closing(LocalBroker(tmp_path)) as outside:
        stack = project(flow("orders"))
        stack.serve_all(outside, services=("gateway", "runner"))
        all_run(stack, 40)
        outside.kill()
        cut(last_block(outside.store))
        outside.start()
        until(stack.ready)
        all_run(stack)
        until(lambda: "a damaged store lost" in stack.findings())


def test_a_damaged_projection_is_rebuilt_without_a_write(project):
    stack = project(flow("orders")).up()
    all_run(stack, 100)
    halt(stack, signal.SIGINT)
    for file in (stack.data / "projection").iterdir():
        size = file.stat().st_size
        file.write_bytes(file.read_bytes()[: size // 2].ljust(size, b"\0"))
    stack.up()
    until(lambda: len(stack.admin("GET", "triggers").json().get("items", ())) == 100)
    assert "damaged store" not in stack.findings()


def test_an_unreadable_event_holds_up_only_its_own_lane(project):
    stack = project(flow("orders") + flow("refunds") + flow("stock")).up()
    for name in ("orders", "refunds"):
        stack.settled(stack.send(name))
    stack.post("flows/orders/deactivate")
    trigger = stored_events(stack.nats, streams.TRIGGERS)[0]
    lane = stored_events(stack.nats, streams.RUNS, "RunFinished")[-1]["natsSubject"]
    subject, _ = trigger.pop("natsSubject"), trigger.pop("storedAt")
    trigger["data"] |= {"kind": "from-the-future", "triggerId": "strange"}
    before = stack.send("orders")
    on_broker(stack.nats, lambda js: js.publish(subject, json.dumps(trigger).encode()))
    on_broker(stack.nats, lambda js: js.publish(lane, b"\xff not even JSON"))
    behind, refund = stack.send("orders"), stack.send("refunds")
    stack.post("flows/orders/activate")

    until(lambda: "from-the-future" in (stack.get(f"triggers/{behind}")["waitingFor"] or ""))
    until(lambda: lane in (stack.get(f"triggers/{refund}")["waitingFor"] or ""))
    assert stack.settled(before)["status"] == "SUCCESS"
    assert stack.settled(stack.send("stock"))["status"] == "SUCCESS"
    until(lambda: stack.findings().count("cannot be read") == 2)
    held_up = {"status": "ok", "heldUp": "cannot start a run"}
    until(lambda: stack.http.get("/readyz").json() == held_up)
    stack.cli("discard", "strange")
    assert stack.settled(behind)["status"] == "SUCCESS"
    assert "process_restarting" not in stack.output()


def test_a_run_that_outlives_its_triggers_does_not_pass_over_new_ones(project, tmp_path):
    with contextlib.closing(LocalBroker(tmp_path)) as outside:
        stack = project(flow("orders"))
        gateway = stack.serve_all(outside, services=("gateway", "runner"))["gateway"]
        stack.post("flows/orders/deactivate")
        (stack.folder / "hold").touch()
        sent = [stack.send("orders", {"do": "hang", "while": "hold"}) for _ in range(40)]
        stack.post("flows/orders/activate")
        stack.running(sent[0])
        gateway.kill()
        outside.kill()
        cut(last_block(outside.store))
        outside.start()
        until(lambda: "log_damaged" in stack.output())
        stack.serve("gateway", outside)
        until(stack.ready)
        (stack.folder / "hold").unlink()
        all_run(stack)


def test_up_goes_on_when_its_broker_returns_without_the_last_edit(project):
    stack = project(flow("orders")).up()
    stack.post("flows/orders/deactivate")
    os.kill(broker := stack.pid("nats-server"), signal.SIGSTOP)
    block = last_block(stack.data / "broker/store", streams.DEFINITIONS)
    os.truncate(block, block.stat().st_size - 10)
    gateway = stack.pid("serve gateway")
    os.kill(broker, signal.SIGKILL)
    until(lambda: not alive(gateway) and stack.ready(), 40)
    all_run(stack, 1)
    until(lambda: "of TIDEGATE_DEFINITIONS" in stack.findings())


def test_retention_that_a_gateway_has_missed_is_no_damage(project):
    short = '[policies]\npayload_retention = "1s"\nhistory_retention = "2s"\n'
    stack, other = project(short + flow("orders")).up(), Api(free_port())
    serve = ("serve", "gateway", "--port", other.port, "--nats", stack.nats, "--data", "other")
    stack.post("flows/orders/deactivate")
    away, trigger = stack.start(*serve), stack.send("orders")
    until(lambda: other.ready() and other.get(f"triggers/{trigger}"), 40)
    away.kill()
    stack.post("flows/orders/activate")

    until(lambda: stack.admin("GET", f"triggers/{trigger}").status_code == 404)
    end = on_broker(stack.nats, lambda js: js.stream_info(streams.RUNS)).state.last_seq
    until(
        lambda: on_broker(stack.nats, lambda js: js.stream_info(streams.RUNS)).state.first_seq > end
    )
    stack.start(*serve)
    until(lambda: other.ready() and other.admin("GET", f"triggers/{trigger}").status_code == 404)
    assert "log_damaged" not in stack.output()
