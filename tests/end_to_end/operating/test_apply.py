import json
import os
import signal

import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import flow
from tests.harness.waiting import until

HOOK = '[webhooks.in]\npath = "in"\npublic = true\n'
STEP = {"python": "scripted:step"}


def attached(name, more=""):
    return f'[flows.{name}]\nwebhook = "in"\nsteps = [{{ python = "scripted:step" }}]\n{more}\n'


@pytest.fixture(scope="module")
def running(module_project):
    return module_project().up()


@pytest.fixture
def stack(running):
    yield running
    running.apply("", "--force", "--discard-waiting")


def test_apply_shows_its_changes_and_the_addresses_answer_at_once(stack):
    said = stack.apply("[webhooks.random]\n" + flow("orders"))
    assert "+ webhooks.orders\n+ flows.orders" in said
    assert stack.settled(stack.send("orders"))["status"] == "SUCCESS"
    url = stack.get("webhooks/random")["url"]
    assert url in said

    changed = '[webhooks.random]\nmax_body = "1MB"\n' + flow("orders", "auto_commit = true")
    assert "~ flows.orders (auto_commit)" in stack.apply(changed, "--dry-run")
    assert len(json.loads(stack.cli("apply", "--json"))["changes"]) == 2
    assert "No changes" in stack.cli("apply")
    assert stack.get("webhooks/random")["url"] == url


def test_a_broken_file_changes_nothing(stack):
    before = stored_events(stack.nats, "TIDEGATE_DEFINITIONS", "DefinitionsChanged")
    assert "flows.bad.max_runtime" in stack.apply(
        flow("good") + flow("bad", "max_runtime = 1"), ok=False
    )
    unset = '[variables.t]\ntype = "secret"\nenv = "UNSET"\n[webhooks.a]\ntoken = "${t}"'
    assert "UNSET is not set" in stack.apply(unset, ok=False)
    assert stored_events(stack.nats, "TIDEGATE_DEFINITIONS", "DefinitionsChanged") == before


def test_an_edit_stands_until_the_file_changes_that_key_and_then_needs_force(stack):
    stack.apply(HOOK + attached("a") + attached("b"))
    edited = {"webhook": "in", "steps": [STEP], "maxRuntime": "5m"}
    assert stack.admin("PUT", "flows/a", json=edited).json()["definition"] == edited
    stack.apply(HOOK + attached("a") + attached("b", "auto_commit = true"))
    assert stack.get("flows/a")["definition"] == edited

    stack.apply(HOOK + attached("a", "auto_commit = true") + attached("b", "auto_commit = true"))
    assert stack.get("flows/a")["definition"] == edited | {"autoCommit": True}

    refused = stack.apply(HOOK + attached("a", 'max_runtime = "1m"') + attached("b"), ok=False)
    assert "flows.a.max_runtime changed both" in refused
    assert stack.get("flows/b")["definition"]["autoCommit"]
    stack.cli("apply", "--force")
    assert stack.get("flows/a")["definition"]["maxRuntime"] == "1m"


def test_a_file_that_would_remove_everything_needs_force_and_can_be_undone(stack):
    toml = "[webhooks.in]\n" + attached("delta", "url_trigger = {}")
    stack.apply(toml)
    stack.cli("run", "delta", "--at", "2026-01-02T03:04:05Z", "--set-last-runtime")

    def known():
        delta = stack.get("flows/delta")
        return stack.get("webhooks/in")["url"], delta["url"], delta["lastRuntime"]

    until(lambda: all(known()))
    before = known()
    for wrong in ("", flow("other")):
        assert "none of the flows and webhooks in force" in stack.apply(wrong, ok=False)
    stack.cli("apply", "--force")
    assert stack.http.post(before[0]).status_code == 404
    stack.apply(toml, "--force")
    assert known() == before
    assert stack.http.post(before[0]).status_code == 200


def test_a_flow_deleted_through_the_api_stays_deleted(stack):
    stack.apply(HOOK + attached("a"))
    assert stack.admin("DELETE", "flows/a").status_code == 204
    stack.cli("apply")
    assert stack.admin("GET", "flows/a").status_code == 404


def test_a_flow_attached_later_gets_what_waited_and_not_what_was_done(stack):
    stack.apply(HOOK + attached("old"))
    done = stack.send("in")
    stack.settled(done)
    stack.post("flows/old/deactivate")
    waiting = [stack.send("in")]
    stack.apply(HOOK)
    waiting.append(stack.send("in"))
    assert stack.get("webhooks/in")["waiting"] == 2
    stack.apply(HOOK + attached("new"))
    stack.settled(waiting[-1])
    assert [start["id"] for start in stack.journal("start", flow="new")] == waiting
    assert [run["flow"] for run in stack.settled(done)["runs"]] == ["old"]


def test_each_attached_flow_has_its_own_place(stack):
    stack.apply(HOOK + attached("one"))
    stack.post("flows/one/deactivate")
    early = stack.send("in")
    stack.apply(HOOK + attached("one") + attached("two"))
    trigger = stack.settled(stack.send("in"))
    assert trigger["status"] == "QUEUED"
    assert {r["flow"]: r["status"] for r in trigger["runs"]} == {"one": "QUEUED", "two": "SUCCESS"}

    assert 'wait for flow "one"' in stack.apply(HOOK + attached("two"), ok=False)
    stack.cli("apply", "--discard-waiting")
    assert [stack.settled(i)["status"] for i in (early, trigger["id"])] == ["SKIPPED", "SUCCESS"]


def test_removing_a_webhook_that_holds_triggers_needs_consent(stack):
    stack.apply(HOOK)
    trigger = stack.send("in", content=b"kept")
    assert "--discard-waiting" in stack.apply("", ok=False)
    stack.cli("apply", "--discard-waiting", "--force")
    assert stack.http.post("/hooks/in").status_code == 404
    assert trigger in [t["id"] for t in stack.get("triggers", status="SKIPPED")["items"]]
    assert stack.admin("GET", f"triggers/{trigger}/payload").content == b"kept"
    stack.apply(HOOK)
    assert stack.get("webhooks/in")["waiting"] == 0


def test_a_project_too_large_for_one_event_is_applied_whole(stack):
    stack.apply("".join(flow(f"f{n}", f'description = "{"x" * 1000}"') for n in range(1200)))
    assert stack.settled(stack.send("f1199"))["status"] == "SUCCESS"
    assert len(json.loads(stack.cli("flows", "--json"))["items"]) == 1200


def test_a_second_gateway_knows_new_addresses_and_triggers_at_once(stack):
    other = stack.second_gateway()
    stack.apply(flow("shared"))
    for _ in range(10):
        assert stack.get(f"triggers/{other.send('shared')}")["webhook"] == "shared"
        assert other.settled(stack.send("shared"))["status"] == "SUCCESS"


def test_a_flow_is_not_renamed_in_the_middle_of_a_cycle(stack):
    stack.apply(HOOK + attached("before"))
    run = stack.running(stack.send("in", {"do": "hang"}))
    for flags in ([], ["--discard-waiting"]):
        assert "is in a cycle" in stack.apply(HOOK + attached("after"), *flags, ok=False)
    stack.post(f"runs/{run}/cancel")
    stack.cli("apply")


def test_a_change_that_would_lose_or_repeat_work_needs_consent(project):
    steps = '[{ command = ["true"], once = true }, { command = ["false"] }]'
    half_done = flow("half", steps=steps, webhook='key = "json:key"')
    unattached = '[webhooks.pay]\npath = "pay"\npublic = true\nkey = "json:key"\n'
    emits = flow("emits", steps='[{ python = "emitting:step" }]')
    toml = f"{half_done}{unattached}{emits}[topics.told]\n"
    stack = project(toml)
    (stack.folder / "emitting.py").write_text("def step(ctx): ctx.emit('told', {})")
    stack.up().send("pay", {"key": 1})
    assert stack.settled(stack.send("half", {"key": 1}))["runs"][0]["held"]

    renamed = toml.replace("[flows.half]", "[flows.other]")
    assert "would do those steps again" in stack.apply(renamed, ok=False)
    wait = '[{ wait_for = { webhook = "pay", key = "1", timeout = "1h" } }]'
    assert "none would ever run them" in stack.apply(toml + flow("waits", steps=wait), ok=False)
    os.kill(relay := stack.pid("serve queue"), signal.SIGSTOP)
    stack.settled(stack.send("emits"))
    without_topic = toml.removesuffix("[topics.told]\n")
    assert 'on their way to topic "told"' in stack.apply(without_topic, ok=False)
    os.kill(relay, signal.SIGCONT)
    until(lambda: stack.get("triggers", topic="told")["items"])
    stack.apply(without_topic)
