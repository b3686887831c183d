"""Ticks and plans on real processes."""

import json
import time
from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise

import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import DESCRIBE, flow, url_flow
from tests.harness.waiting import until

at = datetime.fromisoformat
EACH_SECOND = 'schedule.every = "1s"'


def scheduled(name, *lines, steps='[{ python = "scripted:step" }]'):
    return f"[flows.{name}]\nsteps = {steps}\n" + "\n".join(lines) + "\n"


def ticks(url, name):
    events = stored_events(url, "TIDEGATE_TRIGGERS")
    return [e["data"] for e in events if e["data"].get("flow") == name and "dueAt" in e["data"]]


def test_two_schedulers_fire_each_instant_once_through_edits_and_a_kill(project, broker):
    stack = project(scheduled("beat", EACH_SECOND, 'schedule.missed = "all"'))
    first = stack.serve_all(broker)["scheduler"]
    stack.serve("scheduler", broker)
    definition = stack.get("flows/beat")["definition"]
    for version in range(3):
        until(lambda version=version: len(stack.journal("end")) >= 2 + 2 * version)
        stack.admin("PUT", "flows/beat", json=definition | {"description": str(version)})
    next_run = at(stack.get("flows/beat")["nextRun"]).timestamp()
    until(lambda: time.time() >= next_run)
    first.kill()
    count = len(stack.journal("end"))
    until(lambda: len(stack.journal("end")) >= count + 3)
    stack.post("flows/beat/deactivate")

    stored = ticks(broker.url, "beat")
    assert {at(b["dueAt"]) - at(a["dueAt"]) for a, b in pairwise(stored)} == {timedelta(seconds=1)}
    due = {tick["triggerId"]: at(tick["dueAt"]).timestamp() for tick in stored}
    starts = stack.journal("start")
    assert len({start["id"] for start in starts}) == len(starts)
    assert all(start["time"] >= due[start["id"]] for start in starts)
    assert stack.get("flows/beat")["nextRun"] is None


def test_missed_ticks_follow_the_setting_and_an_inactive_flow_catches_up_nothing(project, broker):
    modes = ("once", "skip", "all")
    toml = "".join(scheduled(mode, EACH_SECOND, f'schedule.missed = "{mode}"') for mode in modes)
    stack = project(toml + scheduled("off", EACH_SECOND))
    stack.serve_all(broker, services=("gateway", "runner"))
    stack.post("flows/off/deactivate")
    four_ticks_later = time.time() + 4
    until(lambda: time.time() >= four_ticks_later)
    activated = time.time()
    stack.post("flows/off/activate")
    stack.serve("scheduler", broker)
    until(lambda: {start["flow"] for start in stack.journal("end")} == {*modes, "off"})

    once = stack.settled(ticks(broker.url, "once")[0]["triggerId"])
    assert (once["status"], once["ticks"] >= 4) == ("SUCCESS", True)
    assert f"standing for {once['ticks']} ticks" in once["log"][0]["message"]
    missed = stack.get("triggers", flow="skip", status="SKIPPED")["items"][-1]
    assert ("missed" in missed["reason"], missed["ticks"] >= 3) == (True, True)
    caught_up = ticks(broker.url, "all")[:4]
    assert [stack.settled(tick["triggerId"])["status"] for tick in caught_up] == ["SUCCESS"] * 4
    off = ticks(broker.url, "off")[0]
    assert at(off["dueAt"]).timestamp() - off.get("ticks", 1) + 1 > activated


def test_ticks_that_a_changed_schedule_had_missed_are_recorded_once(project, broker):
    stack = project(scheduled("changed", EACH_SECOND) + scheduled("dropped", EACH_SECOND))
    stack.serve_all(broker, services=("gateway", "runner"))
    two_ticks_later = time.time() + 2
    until(lambda: time.time() >= two_ticks_later)
    stack.write(scheduled("changed", 'schedule.every = "1h"') + scheduled("dropped"))
    stack.cli("apply", "--dry-run")
    assert not ticks(broker.url, "changed")
    stack.cli("apply")
    stack.cli("apply")
    for name in ("changed", "dropped"):
        (missed,) = until(lambda name=name: stack.get("triggers", flow=name)["items"])
        assert (missed["status"], missed["ticks"] >= 2) == ("SKIPPED", True)
        assert missed["reason"] == "missed before the schedule was changed"


WINDOW = """
import pathlib
from scripted import describe, step

def window(ctx):
    describe(ctx)
    assert not pathlib.Path("broken").exists()

def slow(ctx):
    step(ctx)
    while pathlib.Path("hold").exists():
        __import__("time").sleep(0.01)
"""


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project()
    (stack.folder / "more.py").write_text(WINDOW)
    return stack.up()


def test_one_tick_waits_behind_a_long_run_and_the_rest_are_skipped(stack):
    (stack.folder / "hold").touch()
    slow = scheduled("slow", EACH_SECOND, steps='[{ python = "more:slow" }]')
    stack.apply(slow + flow("other"), "--force")
    until(
        lambda: (
            stack.journal("start", flow="slow")
            and stack.get("flows/slow")["counts"]["SKIPPED"] >= 3
        )
    )
    until(lambda: stack.get("flows/slow")["waiting"])
    counts = stack.get("flows/slow")["counts"]
    assert (counts["RUNNING"], counts["QUEUED"]) == (1, 1)
    assert (
        "still waiting"
        in stack.get("triggers", flow="slow", status="SKIPPED")["items"][0]["reason"]
    )

    (waiting,) = stack.get("triggers", flow="slow", status="QUEUED")["items"]
    stack.post("flows/slow/deactivate")
    # To run a later trigger, the runner must have heard of the deactivation.
    stack.settled(stack.send("other"))
    (stack.folder / "hold").unlink()
    stack.post("flows/slow/activate")
    assert stack.settled(waiting["id"])["reason"] == "the flow was inactive"
    until(lambda: stack.get("flows/slow")["counts"]["SUCCESS"] >= 2)


def test_windows_leave_no_gap_across_failures(stack):
    initial = "initial_last_runtime = 2026-01-01T00:00:00Z"
    stack.apply(
        scheduled("delta", EACH_SECOND, initial, steps='[{ python = "more:window" }]'), "--force"
    )

    def count(status):
        return stack.get("flows/delta")["counts"][status]

    until(lambda: count("SUCCESS"))
    (stack.folder / "broken").touch()
    until(lambda: count("ERROR") >= 2)
    (stack.folder / "broken").unlink()
    before = count("SUCCESS")
    until(lambda: count("SUCCESS") >= before + 2)
    seen = stack.journal("seen", flow="delta")
    windows = [s["props"] for s in seen if stack.settled(s["id"])["status"] == "SUCCESS"]
    assert windows[0]["prop_lastruntime"] == "2026-01-01 00:00:00+00:00"
    assert all(a["prop_actualruntime"] == b["prop_lastruntime"] for a, b in pairwise(windows))


def test_a_scheduled_webhook_flow_takes_max_cycles_a_tick_and_stops_after_three_failures(stack):
    stack.apply(flow("batched", EACH_SECOND, "max_cycles = 2"), "--force")
    idle_ticks = partial(stored_events, stack.nats, "TIDEGATE_RUNS", "TriggersSkipped")
    until(lambda: any(event["data"]["flow"] == "batched" for event in idle_ticks()))
    assert not stack.get("runs", flow="batched")["items"]
    skipped = stack.get("triggers", flow="batched", status="SKIPPED")["items"]
    # A tick is rightly skipped if the runner is a second late for the one before.
    assert all("still waiting" in tick["reason"] for tick in skipped)
    stack.post("flows/batched/deactivate")
    (stack.folder / "down").touch()
    ids = [stack.send("batched") for _ in range(4)]
    ids += [stack.send("batched", {"do": "fail", "while": "down"}), stack.send("batched")]
    stack.post("flows/batched/activate")

    assert stack.settled(ids[4])["runs"][0]["attempts"] == 3
    runs = stack.get("runs", flow="batched")["items"][::-1]
    assert [(run["status"], run["cycles"]) for run in runs] == [("SUCCESS", 2)] * 2 + [
        ("ERROR", 1)
    ] * 3
    (stack.folder / "down").unlink()
    stack.post("flows/batched/activate")
    assert stack.settled(ids[5])["status"] == "SUCCESS"
    status = stack.get("flows/batched")
    assert (status["counts"]["SUCCESS"], status["waiting"]) == (6, 0)


def test_backfill_runs_past_instants_in_order_and_preview_is_the_same_code(stack):
    toml = 'timezone = "Europe/Berlin"\n' + scheduled(
        "nightly", 'schedule.cron = "30 2 * * *"', steps=DESCRIBE
    )
    stack.apply(toml, "--force")
    said = stack.cli(
        "backfill", "nightly", "--from", "2026-03-28", "--to", "2026-03-30T02:30", "--json"
    )
    props = [stack.seen(trigger)["props"] for trigger in json.loads(said)["triggerIds"]]
    instants = ["27 01:30", "28 01:30", "29 01:00", "30 00:30"]
    found = [(p["prop_lastruntime"][8:16], p["prop_actualruntime"][8:16]) for p in props]
    assert found == list(pairwise(instants))
    status = stack.get("flows/nightly")
    assert status["lastRuntime"] is None
    assert "at most 1000" in stack.cli(
        "backfill", "nightly", "--from", "2001-01-01", "--to", "2026-01-01", ok=False
    )

    previewed = stack.post("schedules/preview", json={"cron": "30 2 * * *", "skipDays": []})
    assert previewed == json.loads(stack.cli("schedule", "preview", "nightly", "--json"))
    assert at(previewed["next"][0]) == at(status["nextRun"])
    refused = stack.admin("POST", "schedules/preview", json={"cron": "0 5 31 6 *"})
    assert (refused.status_code, refused.json()["detail"][:5]) == (400, "cron:")


def test_the_plans_count_is_exact_with_two_runners(project, broker):
    names = [f"f{n}" for n in range(4)]
    flows = "".join(map(url_flow, names)) + flow("hook") + url_flow("plus", "plus = true")
    plan = 'plan = "p"\n[plans.p]\nmonthly_runs = 15\nflow_plus = 1\n'
    stack = project(plan + flows)
    stack.serve_all(broker, services=("gateway", "runner", "queue"))
    stack.serve("runner", broker, "--data", stack.folder / "second")
    until(lambda: list(stack.folder.glob("second/runners/*.lock")))
    ids = [stack.post(f"flows/{name}/runs")["triggerId"] for _ in range(8) for name in names]
    statuses = [stack.settled(trigger)["status"] for trigger in ids]
    assert (statuses.count("SUCCESS"), statuses.count("ERROR_SKIP")) == (15, 17)

    delivery = stack.send("hook")
    assert stack.settled(stack.post("flows/hook/runs")["triggerId"])["status"] == "ERROR_SKIP"
    assert stack.settled(stack.called("plus"))["status"] == "SUCCESS"
    skipped = stack.settled(stack.called("f0"))["id"]
    polled = stack.call("f0", action="status", runId=skipped).json()
    assert (polled["status"], "used up" in polled["log"][-1]["message"]) == ("ERROR", True)
    assert stack.get(f"triggers/{delivery}")["status"] == "QUEUED"
    usage = json.loads(stack.cli("usage", "--json"))
    assert (usage["runs"], usage["remainingRuns"], usage["plusRuns"]) == (15, 0, 1)

    stack.apply(plan + 'metered = true\nmax_runtime = "1s"\n' + flows, "--force")
    assert stack.settled(delivery)["status"] == "SUCCESS"
    assert stack.settled(stack.called("f0", json={"sleep": 1.5}))["status"] == "SUCCESS"
    usage = stack.get("usage")
    assert (usage["excessRuns"], usage["excessRuntimeSeconds"] >= 0.5) == (2, True)
