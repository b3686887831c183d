"""Metrics, alert rules, traces, process logs and the doctor."""

import asyncio
import contextlib
import json
import re
import sqlite3
import time
from dataclasses import replace
from datetime import UTC, datetime

import nats
import psutil
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import ROOT
from tests.harness.brokers import new_broker
from tests.harness.receiver import receiver
from tests.harness.stack import ADMIN_TOKEN, flow, url_flow
from tests.harness.waiting import free_port, until
from tidegate.client import Client
from tidegate.store import streams

SERVICES = ("gateway", "scheduler", "runner", "queue")
HOOK_TOKEN, SECRET = "hook-token-0123456789", "secret-value-0123456789"
READS_ALL, READS_ONE = "reads-all-0123456789", "reads-one-0123456789"
TRACE, SENDER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{SENDER}-01", "tracestate": "shop=7"}
PROJECT = f"""
variables.key = {{ type = "secret", env = "SHOP_KEY" }}
readers.all = {{ token = "{READS_ALL}" }}
readers.one = {{ token = "{READS_ONE}", flows = ["good"] }}
webhooks.locked = {{ path = "locked", token = "{HOOK_TOKEN}" }}
flows.locked = {{ webhook = "locked", steps = [{{ python = "scripted:step" }}], secrets = ["key"] }}
{flow("good")}{flow("bad")}{flow("parks", 'on_error = "park"')}{url_flow("called")}
{flow("emits", steps='[{ emit.topic = "told" }]')}
[topics.told]
[flows.hears]
topic = "told"
steps = [{{ python = "scripted:step" }}]
"""


def calling(target):
    http = f'{{ http = {{ url = "{target.url}", allow_private = true }} }}'
    return flow("calls", steps=f'[{{ python = "scripted:step" }}, {http}]')


@pytest.fixture(scope="module")
def stack(module_project, tmp_path_factory):
    """Separate services with traces and JSON logs. Its tests leave it worse and worse."""
    folder = tmp_path_factory.mktemp("broker")
    with (
        receiver() as collector,
        receiver() as target,
        contextlib.closing(new_broker(folder)) as broker,
    ):
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "SHOP_KEY": SECRET,
            "no_proxy": "*",
        }
        stack = module_project(PROJECT + calling(target), env)
        stack.collector, stack.target, stack.broker = collector, target, broker
        stack.ports = {name: free_port() for name in SERVICES}
        stack.services = {
            name: stack.serve(name, broker, "--health-port", port, "--log-format", "json")
            for name, port in stack.ports.items()
        }
        stack.serve_all(broker, services=())
        until(lambda: all(value(scrape(stack), "processes", service=s) for s in SERVICES))
        yield stack
        stack.close()


def ask(stack, token):
    return stack.http.get("/metrics", headers={"Authorization": f"Bearer {token}"})


def scrape(stack, service=None):
    own = service and f"http://127.0.0.1:{stack.ports[service]}/metrics"
    reply = stack.http.get(own) if own else ask(stack, ADMIN_TOKEN)
    assert reply.status_code == 200, reply.text
    assert reply.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    return [s for family in text_string_to_metric_families(reply.text) for s in family.samples]


def value(samples, metric, **labels):
    """The sum of the matching samples, or None without any."""
    found = [
        s.value
        for s in samples
        if s.name == f"tidegate_{metric}" and labels.items() <= s.labels.items()
    ]
    return sum(found) if found else None


def spans(stack, trigger_id):
    found = {}
    for request in list(stack.collector.requests):
        assert request.path == "/v1/traces"
        for batch in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            for span in batch.scope_spans[0].spans:
                if any(fact.value.string_value == trigger_id for fact in span.attributes):
                    found[span.name] = span
    return found


def all_spans(stack, trigger_id, count):
    until(lambda: len(spans(stack, trigger_id)) == count)
    return spans(stack, trigger_id)


def can_export(pid):
    """Only the exporter loads protobuf."""
    return any("_upb" in part.path for part in psutil.Process(pid).memory_maps())


def test_the_doctor_has_no_advice_for_a_healthy_installation(stack):
    until(lambda: not stack.findings())
    lines = stack.cli("doctor").splitlines()
    assert {line.split()[0] for line in lines} == {"ok"}, lines
    assert all(any(f"{name}: 1 running" in line for line in lines) for name in SERVICES)


def test_metrics_need_a_token_that_sees_every_flow(stack):
    tokens = (ADMIN_TOKEN, READS_ALL, READS_ONE, "wrong")
    assert [ask(stack, token).status_code for token in tokens] == [200, 200, 403, 401]


def test_accepted_refused_and_run_time_are_counted(stack):
    for _ in range(3):
        stack.settled(stack.send("good", {"sleep": 0.3}))
    stack.settled(stack.called("called"))
    for path in ("locked", "locked", "made-up"):
        stack.http.post(f"/hooks/{path}")
    stack.call("made-up")
    until(lambda: value(scrape(stack), "run_seconds_count") == 4)
    found = scrape(stack)
    assert value(found, "accepted_total", kind="webhook", name="good") == 3
    assert value(found, "accepted_total", kind="url", name="called") == 1
    assert value(found, "refused_total", name="locked", status="401") == 2
    assert value(found, "refused_total", name="", status="404") == 2
    assert value(found, "runs_total", flow="good", status="SUCCESS") == 3
    assert value(found, "cycles_total", flow="good") == 3
    assert 0.9 <= value(found, "run_seconds_sum") < 30
    assert value(found, "run_seconds_bucket", le="0.25") <= 1
    assert value(found, "broker_up") == 1
    assert 0 < value(found, "store_used_ratio", store="triggers") < 0.01
    assert value(scrape(stack, "gateway"), "accepted_total") == 4
    assert value(scrape(stack, "runner"), "runs_total") == 4
    assert value(scrape(stack, "runner"), "accepted_total") is None
    for found in (scrape(stack), scrape(stack, "queue")):
        last = value(found, "policy_pass_timestamp_seconds", policy="payload_retention")
        assert 0 < time.time() - last < 300


def test_a_late_tick_is_measured(stack):
    scheduler = psutil.Process(stack.services["scheduler"].pid)
    scheduler.suspend()
    due = int(time.time()) + 4
    schedule = {"every": "1h", "nextRun": datetime.fromtimestamp(due, UTC).isoformat()}
    assert stack.admin("PUT", "flows/called/schedule", json=schedule).status_code == 200
    until(lambda: time.time() > due + 1)
    scheduler.resume()
    until(lambda: value(scrape(stack), "schedule_lateness_seconds_count") == 1)
    late = value(scrape(stack, "scheduler"), "schedule_lateness_seconds_sum")
    assert 1 <= late <= time.time() - due


def test_projection_lag_counts_events_that_are_not_projected(stack):
    until(lambda: value(scrape(stack), "projection_lag_events") == 0)
    (path,) = (stack.data / "projection").rglob("status.sqlite")
    with contextlib.closing(sqlite3.connect(path, timeout=10)) as db:
        db.execute("BEGIN IMMEDIATE")
        sent = [stack.send("good", {}) for _ in range(3)]
        assert value(scrape(stack), "projection_lag_events") >= 3
    stack.settled(sent[-1])
    until(lambda: value(scrape(stack), "projection_lag_events") == 0)


def test_a_trace_leads_from_the_sender_through_each_step(stack):
    found = all_spans(stack, stack.send("calls", {"sleep": 0.1}, headers=TRACED), 4)
    receive, cycle = found["receive calls"], found["cycle calls"]
    python, http = found["step scripted:step"], found["step http"]
    assert {span.trace_id.hex() for span in found.values()} == {TRACE}
    assert receive.parent_span_id.hex() == SENDER
    assert cycle.parent_span_id == receive.span_id
    assert python.parent_span_id == http.parent_span_id == cycle.span_id
    assert python.end_time_unix_nano - python.start_time_unix_nano >= 0.099e9
    assert stack.target.requests[-1].headers["traceparent"] == f"00-{TRACE}-{http.span_id.hex()}-01"
    assert stack.target.requests[-1].headers["tracestate"] == "shop=7"
    assert can_export(stack.services["runner"].pid)


def test_a_trace_continues_through_a_topic(stack):
    sent = stack.send("emits", {}, headers=TRACED)
    (event,) = until(lambda: stack.get(f"triggers/{sent}")["emitted"])
    emitter, heard = all_spans(stack, sent, 3)["cycle emits"], all_spans(stack, event["id"], 2)
    assert {span.trace_id.hex() for span in heard.values()} == {TRACE}
    assert heard["cycle hears"].parent_span_id == emitter.span_id
    with Client(stack.url, ADMIN_TOKEN) as client:
        _, seen = next(client.events(topics=["told"], after="0"))
    assert seen["traceparent"] == f"00-{TRACE}-{emitter.span_id.hex()}-01"


def test_an_unsampled_trace_is_dropped_and_a_malformed_one_starts_afresh(stack):
    unsampled = stack.send("good", {}, headers={"traceparent": f"00-{TRACE}-{SENDER}-00"})
    found = all_spans(stack, stack.send("good", {}, headers={"traceparent": "00-x"}), 3)
    assert found["receive good"].parent_span_id == b""
    assert len({span.trace_id for span in found.values()}) == 1
    assert spans(stack, unsampled) == {}


def test_a_failure_is_in_the_trace_and_the_json_log_without_secrets(stack):
    stack.settled(stack.send("parks", {"do": "permanent"}))
    script = {"do": "fail", "text": f"refused {SECRET}"}
    sent = stack.send("locked", script, headers={"Authorization": f"Bearer {HOOK_TOKEN}"})
    status = all_spans(stack, sent, 3)["step scripted:step"].status
    assert status.code == status.STATUS_CODE_ERROR
    assert "refused" in status.message
    until(lambda: "flow_deactivated" in stack.output())
    lines = [json.loads(line) for line in stack.output().splitlines()]
    assert all({"event", "level", "timestamp", "service"} <= line.keys() for line in lines)
    said = {(line["service"], line["event"], line.get("flow")) for line in lines}
    assert {("runner", "run_failed", "locked"), ("queue", "flow_deactivated", "locked")} <= said
    exported = b"".join(request.body for request in stack.collector.requests).decode("latin-1")
    for private in (SECRET, HOOK_TOKEN, ADMIN_TOKEN, READS_ALL, "broker-password"):
        assert private not in stack.output() + exported + ask(stack, ADMIN_TOKEN).text


def test_a_stopped_flow_shows_its_backlog_and_the_doctor_says_what_to_do(stack):
    before = time.time()
    first = stack.send("bad", {"do": "fail"})
    after = time.time()
    stack.settled(first), stack.settled(stack.send("bad", {}))
    least, found = time.time() - after, scrape(stack)
    assert least <= value(found, "oldest_waiting_seconds", flow="bad") <= time.time() - before
    names = ("backlog", "flow_active", "parked")
    assert [value(found, name, flow="bad") for name in names] == [2, 0, 0]
    assert [value(found, name, flow="parks") for name in names] == [0, 1, 1]
    assert value(found, "oldest_waiting_seconds", flow="good") == 0
    said = stack.cli("doctor", ok=False)
    assert re.search(r"problem +flow bad is inactive, with 2 waiting: .*scripted failure", said)
    assert "fix the cause, then `tidegate activate bad`" in said
    assert "`tidegate replay --flow parks --status error`" in said
    assert "webhook locked refused a sender with 401" in said


def test_alert_rules_and_the_manual_name_the_metrics_that_are_exported(stack):
    exported = {sample.name for sample in scrape(stack)}
    (group,) = yaml.safe_load((ROOT / "deploy" / "alerts.yml").read_text())["groups"]
    named = {name for rule in group["rules"] for name in re.findall(r"tidegate_\w+", rule["expr"])}
    assert len(named) > 8
    assert named <= exported
    manual = (ROOT / "docs/operations/observability.md").read_text()
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in exported}
    assert set(re.findall(r"`(tidegate_\w+)`", manual)) == families


def findings(stack, word):
    return [(f["level"], f["what"]) for f in stack.get("doctor")["items"] if word in f["what"]]


def test_the_doctor_warns_of_a_filling_store_and_then_names_it_a_problem(stack):
    async def fill(share):
        async with await nats.connect(stack.broker.url) as client:
            info = await client.jetstream().stream_info(streams.TRIGGERS)
            cap = int(info.state.bytes / share)
            await client.jetstream().update_stream(replace(info.config, max_bytes=cap))

    asyncio.run(fill(0.9))
    assert findings(stack, "full") == [("warning", "the store for triggers is 90% full")]
    asyncio.run(fill(0.99))
    assert findings(stack, "full") == [("problem", "the store for triggers is 99% full")]
    asyncio.run(fill(0.001))
    assert findings(stack, "full") == []


def test_the_doctor_names_a_used_up_plan_unless_it_is_metered(stack):
    def apply(**plan):
        project = stack.get("project") | {"plan": "tiny", "plans": {"tiny": plan}}
        stack.post("apply", json=project, params={"force": True})

    apply(monthlyRuns=1)
    assert findings(stack, "plan") == []
    stack.settled(stack.send("good"))
    assert findings(stack, "plan") == [("problem", "the plan's monthly runs are used up")]
    apply(monthlyRuns=1, metered=True)
    assert findings(stack, "plan") == []


def test_the_doctor_names_a_missing_service_then_broker_then_gateway(stack):
    def problems():
        items = json.loads(stack.cli("doctor", "--json", ok=False))["items"]
        return [f"{i['what']} -> {i['advice']}" for i in items if i["level"] == "problem"]

    def stop(name):
        stack.services[name].terminate()
        stack.services[name].wait(30)

    stop("runner")
    assert value(scrape(stack), "processes", service="runner") == 0
    assert re.match("no runner is running.* -> start `tidegate serve runner`", problems()[0])

    stack.broker.kill()
    assert value(scrape(stack), "broker_up") == 0
    assert value(scrape(stack, "gateway"), "accepted_total") > 0
    assert re.match("senders get 503.* -> start the broker", problems()[0])

    stop("gateway")
    (problem,) = problems()
    assert stack.url in problem
    assert "`tidegate up`" in problem
    assert all(json.loads(line) for line in stack.output().splitlines())


def test_up_traces_nothing_by_default_and_passes_the_log_format_on(project):
    with receiver() as target:
        stack = project(calling(target) + flow("bad"))
        stack.env = {k: v for k, v in stack.env.items() if not k.startswith("OTEL_")}
        stack.up("--log-format", "json")
        assert stack.settled(stack.send("calls", {}, headers=TRACED))["status"] == "SUCCESS"
    assert "traceparent" not in target.requests[0].headers
    assert not any(can_export(process.pid) for process in stack.tree())
    stack.send("bad", {"do": "fail"})
    (line,) = until(lambda: re.findall(".*run_failed.*", stack.output()))
    assert json.loads(line)["service"] == "runner"
