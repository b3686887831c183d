import contextlib
import json
import os
import re
import signal
import socket
import stat
from urllib.parse import urlsplit

import httpx
import psutil

from tests.harness.brokers import stored_events
from tests.harness.stack import alive, flow
from tests.harness.waiting import free_port, listening, until
from tidegate.basics import units
from tidegate_cli.up import nats_binary
from tidegate_cli.up.supervisor import STOP_SECONDS

GARBLED = {"Content-Encoding": "gzip", "Connection": "close"}


def test_ctrl_c_stops_everything_and_a_cut_off_cycle_runs_again_without_an_error(project):
    stack = project(flow("orders") + flow("quick") + flow("paused")).up("--stop-timeout", "2s")
    stack.cli("deactivate", "paused")
    (stack.folder / "hold").touch()
    hanging = stack.send("orders", {"do": "hang", "while": "hold"})
    quick = stack.send("quick", {"sleep": 1})
    until(lambda: len(stack.journal("start")) == 2)
    pids, address = [process.pid for process in stack.tree()], stack.nats

    os.killpg(stack.process.pid, signal.SIGINT)
    assert stack.process.wait(30) == 0
    until(lambda: not any(map(alive, pids)))
    assert stack.journal("rollback", id=hanging)
    assert stack.journal("commit", id=quick)
    assert "Traceback" not in stack.output()
    assert "is running" in stack.cli("flows", ok=False)

    (stack.folder / "hold").unlink()
    stack.up()
    assert stack.settled(hanging)["status"] == "SUCCESS"
    assert [start["attempt"] for start in stack.journal("start")] == [1, 1, 1]
    assert not stack.get("flows/paused")["active"]
    assert stack.nats == address


def test_a_signal_to_every_process_at_once_is_not_the_flows_error(project):
    stack = project(flow("orders")).up("--stop-timeout", "2s")
    (stack.folder / "hold").touch()
    trigger = stack.send("orders", {"do": "hang", "while": "hold"})
    until(lambda: stack.journal("start"))
    for process in reversed(stack.tree()):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert stack.process.wait(30) == 0
    (stack.folder / "hold").unlink()
    assert stack.up().settled(trigger)["status"] == "SUCCESS"
    assert not stored_events(stack.nats, "TIDEGATE_DEFINITIONS", "FlowDeactivated")


def test_a_stop_waits_for_steps_and_accepts_deliveries_meanwhile(project):
    stack = project(flow("orders")).up("--stop-timeout", "1.5m", "--worker-memory", "1GiB")
    (stack.folder / "hold").touch()
    slow = stack.send("orders", {"do": "hang", "while": "hold"})
    until(lambda: stack.journal("start"))
    passed_on = json.loads(psutil.Process(stack.pid("serve runner")).environ()["TIDEGATE_SETTINGS"])
    assert passed_on["stop_timeout"] == 90
    assert passed_on["worker_memory"] == units.GIB

    stack.process.terminate()
    until(lambda: "up to 90 s to end; a second Ctrl-C" in stack.output())
    # The step outlasts the time that the supervisor gives to any other process.
    assert stack.get(f"triggers/{slow}", wait=int(STOP_SECONDS) + 1)["status"] == "RUNNING"
    late = stack.send("orders")
    (stack.folder / "hold").unlink()
    assert stack.process.wait(20) == 0
    assert [entry["what"] for entry in stack.journal()] == ["start", "end", "commit"]
    assert stack.up().settled(late)["status"] == "SUCCESS"
    assert [start["id"] for start in stack.journal("start")] == [slow, late]


def test_a_second_ctrl_c_does_not_wait_for_steps(project):
    stack = project(flow("orders")).up()
    stack.send("orders", {"do": "hang"})
    until(lambda: stack.journal("start"))
    pids = [process.pid for process in stack.tree()]
    stack.process.send_signal(signal.SIGINT)
    until(lambda: "second Ctrl-C" in stack.output())
    stack.process.send_signal(signal.SIGINT)
    assert stack.process.wait(10) == 0
    until(lambda: not any(map(alive, pids)))


def test_a_bad_duration_or_size_is_refused(project):
    stack = project(flow("orders"))
    assert "not a duration" in stack.cli("up", "--stop-timeout", "30", ok=False)
    assert "at least 1MiB" in stack.cli("serve", "runner", "--worker-memory", "512", ok=False)


def test_up_names_what_is_in_its_way(project):
    stack = project(flow("orders")).up()
    assert f"process {stack.process.pid}" in stack.cli("up", "--port", free_port(), ok=False)
    other = project(flow("orders"))
    assert f"port {stack.port} on 127.0.0.1 is already in use" in other.cli(
        "up", "--port", stack.port, ok=False
    )
    assert "is running for" in other.cli("apply", ok=False)
    other.env["TIDEGATE_NATS_SERVER"] = "/bin/true"
    assert "not a nats-server" in other.cli("up", "--port", other.port, ok=False)
    broken = project("[flows.a]")
    assert "flows.a.steps: is missing" in broken.cli("up", ok=False)
    assert not broken.data.exists()
    assert stack.ready()


def test_the_embedded_broker_is_private_and_the_token_is_generated(project, tmp_path):
    stack = project(flow("orders"), {"XDG_CACHE_HOME": str(tmp_path)})
    del stack.env["TIDEGATE_ADMIN_TOKEN"]
    stack.env["TIDEGATE_NATS_SERVER"] = str(nats_binary.find())
    stack.up("--data", tmp_path / "data")
    stack.data = tmp_path / "data"

    sockets = psutil.Process(stack.pid("nats-server")).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
    with socket.create_connection(("127.0.0.1", urlsplit(stack.nats).port), 10) as stranger:
        stranger.sendall(b"CONNECT {}\r\nPING\r\n")
        assert b"Authorization Violation" in stranger.makefile("rb").read()
    for name in ("admin-token", "up.json", "broker/url", "broker/nats.conf", "."):
        assert stat.S_IMODE((stack.data / name).stat().st_mode) & 0o077 == 0
    token = (stack.data / "admin-token").read_text().strip()
    assert token not in stack.output()
    assert stack.http.get("/api/flows", headers={"Authorization": f"Bearer {token}"}).is_success
    assert "orders" in stack.cli("flows", cwd=tmp_path)


def test_init_writes_a_project_that_runs_and_overwrites_nothing(project):
    stack = project()
    assert "already there" in stack.cli("init", ok=False)
    (stack.folder / "tidegate.toml").unlink()
    stack.cli("init")
    assert json.loads(stack.cli("check", "--json"))["flows"] == 1
    url = stack.up().get("webhooks/hello")["url"]
    assert f"curl {url}" in stack.output()
    trigger = stack.http.post(url, content=b"1234").json()["triggerId"]
    assert "Hello! Got 4 bytes." in stack.messages(trigger)


def test_a_service_without_http_answers_health_checks(project, broker):
    port = free_port()
    project().serve("queue", broker, "--health-port", port)
    until(lambda: listening(port))

    def status(path):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code

    until(lambda: status("/readyz") == 200)
    broker.kill()
    until(lambda: status("/readyz") == 503)
    assert status("/healthz") == 200


def test_a_refused_file_leaves_the_stored_definitions_running_and_is_reported(project):
    keyed = flow("orders", webhook='key = "json:n"\nlanes = 2')
    stack = project(keyed).up()
    stack.post("flows/orders/deactivate")
    stack.send("orders")
    for file, cause in (
        (keyed.replace("lanes = 2", "lanes = 3"), "triggers still wait"),
        (keyed + "oops", "not valid TOML"),
    ):
        stack.stop()
        stack.write(file)
        stack.up().send("orders")
        assert re.search(f"NOT APPLIED: .*{cause}.*code that is in the folder now", stack.output())
        until(lambda cause=cause: re.search(f"was refused.*{cause}", stack.findings()))
    stack.apply(keyed)
    until(lambda: "refused" not in stack.findings())


def test_a_folder_without_the_code_stores_deliveries_and_fails_none(project):
    stack = project(flow("orders")).up()
    stack.stop()
    (stack.folder / "tidegate.toml").unlink()
    code = (stack.folder / "scripted.py").rename(stack.folder / "elsewhere")
    trigger = stack.up().send("orders")
    assert "no runner is running" in stack.findings()
    code.rename(stack.folder / "scripted.py")
    stack.apply(flow("orders"))
    assert stack.settled(trigger)["status"] == "SUCCESS"


def test_several_gateways_share_the_port_and_several_runners_the_lanes(project):
    stack = project(flow("orders", webhook='key = "json:key"\nlanes = 8'))
    stack.up("--gateways", 2, "--runners", 2)

    def processes(service):
        # A gateway's own child looks like a gateway for a moment, so only those of `up` count.
        found = psutil.process_iter(["ppid", "cmdline"], ad_value=[])
        own = (one for one in found if one.info["ppid"] == stack.process.pid)
        return [one for one in own if one.info["cmdline"][-2:] == ["tidegate_cli.serve", service]]

    def listening():
        ports = ((one, c) for one in processes("gateway") for c in one.net_connections())
        return {one for one, c in ports if c.status == "LISTEN" and c.laddr.port == stack.port}

    def send(key):
        return stack.send("orders", {"key": key}, headers={"Connection": "close"})

    def counting(counter):
        return set(re.findall(rf'{counter}_total{{.*process="([^"]+)"', stack.metrics()))

    until(lambda: len(listening()) == 2)
    until(lambda: 'processes{service="runner"} 2' in stack.metrics())
    assert {stack.settled(send(key))["status"] for key in range(40)} == {"SUCCESS"}
    until(lambda: len(counting("accepted")) == len(counting("runs")) == 2)
    for _ in range(20):
        stack.http.post("/hooks/orders", content=b"garbled", headers=GARBLED)
    until(lambda: [one["count"] for one in stack.get("webhooks/orders")["refusals"]] == [20])
    assert "already in use" in project(flow("other")).cli(
        "up", "--port", stack.port, "--gateways", 2, ok=False
    )
    (frozen, _) = processes("runner")
    frozen.suspend()
    until(lambda: "warning: runner: 1 of 2 running" in stack.findings())
    assert any("output of `up`" in (one["advice"] or "") for one in stack.get("doctor")["items"])
    frozen.resume()
    (victim, _) = processes("gateway")
    victim.kill()
    until(lambda: not psutil.pid_exists(victim.pid))
    assert httpx.post(f"{stack.url}/hooks/orders", trust_env=False).status_code == 200
    until(lambda: len(listening()) == 2)
    pids = [one.pid for one in stack.tree()]
    assert stack.stop() == 0
    until(lambda: not any(map(alive, pids)))
