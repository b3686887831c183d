"""The broker goes away, or is one that cannot keep the promises."""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx
import pytest

from tests.harness.brokers import LocalBroker, new_broker, on_broker
from tests.harness.links import Link
from tests.harness.senders import Senders, check_promises
from tests.harness.stack import ADMIN_TOKEN, alive, flow
from tests.harness.waiting import listening, until
from tidegate.store import streams


def refused(url, path, body):
    reply = httpx.post(url + path, content=body, timeout=6, trust_env=False)
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")


@pytest.mark.parametrize(("stop", "resume"), [("kill", "start"), ("freeze", "thaw")])
def test_senders_get_503_while_the_broker_is_away_and_all_recovers(project, broker, stop, resume):
    stack = project(flow("orders"))
    processes = stack.serve_all(broker)
    with Senders(stack.url, "orders") as senders:
        stack.get(f"triggers/{senders.ids[0]}")
        getattr(broker, stop)()
        calls = [("/hooks/orders", b"{}")] * 9 + [("/hooks/unknown", b"{}")]
        calls.append(("/hooks/orders", b"{}" + b" " * 1_000_000))
        with ThreadPoolExecutor(len(calls)) as threads:
            list(threads.map(lambda call: refused(stack.url, *call), calls))
        assert stack.http.get("/readyz").status_code == 503
        assert stack.http.get("/healthz").status_code == 200
        assert stack.get(f"triggers/{senders.ids[0]}")["id"] == senders.ids[0]
        getattr(broker, resume)()
        senders.more(60)
    check_promises(stack, broker.url, "orders", senders)
    assert all(process.poll() is None for process in processes.values())


def test_a_long_outage_ends_the_step_without_an_error_and_it_runs_again(project, broker):
    stack = project(flow("orders"))
    stack.serve_all(broker)
    (stack.folder / "hold").touch()
    trigger = stack.send("orders", {"do": "hang", "while": "hold"})
    run = stack.running(trigger)
    worker = until(lambda: stack.journal("start"))[0]["pid"]
    broker.kill()
    until(lambda: not alive(worker))
    (stack.folder / "hold").unlink()
    broker.start()
    assert stack.settled(trigger)["status"] == "SUCCESS"
    assert [start["attempt"] for start in stack.journal("start")] == [1, 1]
    assert stack.get(f"runs/{run}")["reason"] == "the runner lost contact with the broker"


def test_services_stop_on_sigterm_and_start_while_the_broker_is_down(project, broker):
    stack = project(flow("orders"))
    processes = stack.serve_all(broker).values()
    broker.kill()
    for process in processes:
        process.terminate()
    assert [process.wait(15) for process in processes] == [0] * len(processes)

    stack.serve("gateway", broker)
    until(lambda: listening(stack.port))
    refused(stack.url, "/hooks/orders", b"{}")
    broker.start()
    until(stack.ready)
    assert stack.get(f"triggers/{stack.send('orders')}")["waitingFor"] == "a runner"


def test_a_full_store_refuses_new_work_and_still_drains(project):
    stack = project(flow("orders")).up("--max-store", "2MiB")
    stack.post("flows/orders/deactivate")
    body, accepted = b"{}" + b" " * 50_000, []
    while (reply := stack.http.post("/hooks/orders", content=body)).status_code == 200:
        accepted.append(reply.json()["triggerId"])
        assert len(accepted) < 100
    assert reply.status_code == 503
    assert stack.http.post("/hooks/orders", content=body * 40).status_code == 503
    assert stack.http.get("/readyz").status_code == 503
    stack.post("flows/orders/activate")
    assert stack.settled(accepted[-1])["status"] == "SUCCESS"
    assert [start["id"] for start in stack.journal("start")] == accepted


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"synced": False}, "sync_interval: always"), ({"monitored": False}, "cannot tell whether")],
)
def test_a_broker_that_may_not_sync_is_refused_unless_accepted(project, tmp_path, options, cause):
    stack = project(flow("orders"))
    with contextlib.closing(new_broker(tmp_path, **options)) as outside:
        assert stack.serve("runner", outside).wait(30) == 78
        assert cause in stack.output()
        stack.up("--nats", outside.url, "--accept-unsynced")
        assert stack.settled(stack.send("orders"))["status"] == "SUCCESS"


def test_wrong_credentials_are_named_and_not_printed(project, broker):
    stack = project()
    url = broker.url.replace("broker-password", "mistyped-password")
    said = stack.cli("serve", "queue", "--nats", url, ok=False)
    assert "authorization violation" in said.lower()
    assert "mistyped-password" not in said


def test_a_service_does_not_go_on_with_another_log(project, tmp_path):
    with contextlib.closing(LocalBroker(tmp_path)) as outside:
        stack = project(flow("orders"))
        gateway = stack.serve_all(outside, services=["gateway"])["gateway"]
        outside.kill()
        shutil.rmtree(outside.store)
        outside.start()
        assert gateway.wait(30) == 1
        assert "without the log that it had" in stack.output()


def test_a_service_that_starts_as_the_broker_goes_away_waits_for_it(project, tmp_path):
    """The broker dies while the service asks it whether it syncs."""
    with contextlib.closing(LocalBroker(tmp_path)) as outside:
        asked = threading.Event()

        def die_once(data):
            if not asked.is_set():
                outside.kill()
                asked.set()
            return data

        with contextlib.closing(Link(int(outside.monitor.rpartition(":")[2]), die_once)) as link:
            outside.monitor, stack = f"http://127.0.0.1:{link.port}", project()
            gateway = stack.serve("gateway", outside)
            until(asked.is_set)
            outside.start()
            until(lambda: stack.ready() or gateway.poll(), 40)
            assert gateway.poll() is None


def test_an_older_outside_broker_is_refused_with_the_reason(project, broker):
    def as_older(data):
        return re.sub(rb'"version":"[^"]*"', b'"version":"2.14.5"', data)

    with contextlib.closing(Link(broker.port, as_older)) as link:
        url = broker.url.replace(str(broker.port), str(link.port))
        said = project().cli("serve", "queue", "--nats", url, "--accept-unsynced", ok=False)
    assert "2.14.5 is too old: Tidegate needs 2.15.1" in said


def test_a_log_of_a_newer_format_is_refused_by_name(project, broker):
    stack = project(flow("orders"))
    stack.serve_all(broker, services=["gateway"])

    async def renumber(js):
        config = (await js.stream_info(streams.DEFINITIONS)).config
        assert config.metadata["tidegate.format"] == str(streams.FORMAT)
        await js.update_stream(config.evolve(metadata=config.metadata | {"tidegate.format": "99"}))

    on_broker(broker.url, renumber)
    assert stack.serve("runner", broker).wait(30) == 78
    assert "the log has format 99" in stack.output()
    stack.cli("backup", "newer.zip", "--nats", broker.url)
    assert "the log has format 99" in stack.cli("restore", "newer.zip", ok=False)


def test_the_doctor_names_a_process_that_keeps_restarting(project):
    stack = project(flow("orders")).up()
    killed = None
    assert "restarting" not in stack.findings()

    def kill_each_scheduler():
        nonlocal killed
        findings, pid = stack.findings(), stack.pid("serve scheduler")
        if "no scheduler" not in findings and pid != killed:
            os.kill(killed := pid, signal.SIGKILL)
        return "the scheduler keeps restarting" in findings

    until(kill_each_scheduler, 90)


def test_a_gateway_refuses_its_own_port_as_health_port(project, broker):
    stack = project(flow("orders"))
    assert stack.serve("gateway", broker, "--health-port", stack.port).wait(30) == 78
    assert "--health-port must differ" in stack.output()


def test_a_gateway_that_stops_answers_a_long_poll(project, broker):
    stack = project(flow("orders"))
    gateway = stack.serve_all(broker, services=("gateway",))["gateway"]
    path = f"/api/triggers/{stack.send('orders')}?wait=40"
    with contextlib.closing(HTTPConnection("127.0.0.1", stack.port, timeout=30)) as poll:
        poll.request("GET", path, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"})
        # A later request has been answered, so the gateway holds this one.
        stack.get("flows")
        gateway.terminate()
        assert json.load(poll.getresponse())["status"] == "QUEUED"


def test_a_long_poll_outlasts_a_moment_in_which_status_cannot_be_had(project, broker):
    stack = project(flow("orders"))
    stack.process = stack.serve_all(broker, services=("gateway", "runner"))["gateway"]
    stack.settled(stack.send("orders"))
    os.kill(projector := stack.pid("projection.projector"), signal.SIGSTOP)
    path = f"triggers/{stack.send('orders')}"
    with contextlib.closing(HTTPConnection("127.0.0.1", stack.port, timeout=60)) as poll:
        try:
            assert "status does not follow the log" in stack.findings()
            broker.kill()
            poll.request(
                "GET", f"/api/{path}?wait=50", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
            )
            assert stack.admin("GET", path).status_code == 503
            broker.start()
        finally:
            os.kill(projector, signal.SIGCONT)
        assert json.load(poll.getresponse())["status"] == "SUCCESS"
