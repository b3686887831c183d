"""In the queue: retries, parking, alarms, filters, throttles, lanes, replay and discard."""

import json
import os
import signal
import time
from datetime import datetime
from itertools import pairwise

import pytest

from tests.harness.stack import DESCRIBE, flow, url_flow
from tests.harness.waiting import until

RETRY = 'retry = { attempts = 3, delay = "200ms" }'
ALARM = 'on_failure = "alarm"'
LANES = 'key = "json:key"\nlanes = 4'
TOML = "".join(
    [
        flow("retries", 'retry = { attempts = 3, delay = "1500ms" }', 'max_runtime = "3s"'),
        flow("gives_up", RETRY, ALARM),
        flow("waits", 'retry = { for = "1h", delay = "1h" }'),
        url_flow("called", RETRY, ALARM),
        flow("parks", 'on_error = "park"', ALARM),
        flow("filtered", 'when = { "header:X-Kind" = ["a", "b"], "json:n" = 1 }'),
        flow("throttled", 'throttle = "20/s"', webhook=LANES),
        flow("choosy", 'throttle = "1/1h"', 'when = { "json:n" = 1 }'),
        flow("lanes", webhook=LANES),
        flow("hog", webhook='key = "json:key"\nlanes = 16'),
        flow("dropped"),
        flow("again"),
        flow("pair", 'on_error = "park"'),
        f'[flows.partner]\nwebhook = "pair"\nsteps = {DESCRIBE}\n',
        f"[flows.alarm]\nsteps = {DESCRIBE}\n",
    ]
)


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(TOML).up("--workers", 6)


def alarm_for(stack, trigger):
    (seen,) = until(
        lambda: [s for s in stack.journal(flow="alarm") if s["json"]["triggerId"] == trigger]
    )
    return seen["json"]


def test_retries_keep_the_order_and_their_waits_are_no_run_time(stack):
    flaky, after = stack.send("retries", {"do": "flaky", "times": 2}), stack.send("retries")
    assert stack.settled(after)["status"] == stack.settled(flaky)["status"] == "SUCCESS"
    starts = stack.journal("start", flow="retries")
    assert [(s["id"], s["attempt"]) for s in starts] == [
        (flaky, 1),
        (flaky, 2),
        (flaky, 3),
        (after, 1),
    ]
    assert [
        b["time"] - a["time"] >= wait
        for (a, b), wait in zip(pairwise(starts), (1.5, 3, 0), strict=True)
    ] == [True] * 3
    assert not stack.get("runs", flow="retries", status="ERROR")["items"]


def test_the_last_failed_attempt_stops_the_flow_and_raises_the_alarm_once(stack):
    trigger = stack.send("gives_up", {"do": "fail"})
    assert stack.settled(trigger)["runs"][0]["attempts"] == 3
    error = "step 1 (scripted:step): RuntimeError: scripted failure"
    assert alarm_for(stack, trigger) == {
        "flow": "gives_up",
        "triggerId": trigger,
        "error": error,
        "deactivated": True,
    }
    stack.cli("discard", trigger)
    after = stack.send("gives_up")
    stack.post("flows/gives_up/activate")
    assert stack.settled(after)["runs"][0]["attempts"] == 1
    assert stack.settled(trigger)["status"] == "SKIPPED"


def test_any_kind_of_trigger_is_retried_unless_the_failure_is_permanent(stack):
    for script, attempts in (({"do": "fail"}, 3), ({"do": "permanent"}, 1)):
        trigger = stack.settled(stack.called("called", json=script))
        assert (trigger["status"], trigger["runs"][0]["attempts"]) == ("ERROR", attempts)
        assert alarm_for(stack, trigger["id"])["deactivated"] is False


def test_a_wait_outlasts_the_runner_holds_only_its_lane_and_ends_on_activate(stack):
    trigger = stack.send("waits", {"do": "flaky", "times": 1})
    until(lambda: "retry at" in (stack.get(f"triggers/{trigger}")["waitingFor"] or ""))
    os.kill(stack.pid("serve runner"), signal.SIGKILL)
    assert stack.settled(stack.post("flows/waits/runs")["triggerId"])["status"] == "SUCCESS"
    assert len(stack.journal("start", id=trigger)) == 1
    stack.post("flows/waits/activate")
    assert stack.settled(trigger)["status"] == "SUCCESS"


def test_parked_triggers_let_the_rest_pass_and_are_replayed_once_or_discarded(stack):
    (stack.folder / "broken").touch()
    body = json.dumps({"do": "fail", "while": "broken"}).encode()
    first, large, third = (stack.send("parks", content=body + b" " * n) for n in (0, 100_000, 0))
    assert stack.settled(stack.send("parks"))["status"] == "SUCCESS"
    assert alarm_for(stack, first)["deactivated"] is False
    assert stack.admin("DELETE", "flows/parks").status_code == 409
    stack.cli("discard", third)
    (stack.folder / "broken").unlink()

    by_filter = ("replay", "--flow", "parks", "--status", "error")
    assert "Replay 2 triggers?" in stack.cli(*by_filter, typed="n\n", ok=False)
    items = json.loads(stack.cli(*by_filter, "--yes", "--json"))["items"]
    replays = [stack.settled(item["triggerIds"][0]) for item in items]
    assert [(t["replayOf"], t["status"]) for t in replays] == [
        (first, "SUCCESS"),
        (large, "SUCCESS"),
    ]
    assert "Replayed: 0" in stack.cli(*by_filter)
    counts = stack.get("flows/parks")["counts"]
    assert (counts["SUCCESS"], counts["ERROR"], counts["SKIPPED"]) == (3, 2, 1)
    assert not stack.settled(first)["runs"][0]["parked"]


def test_a_replay_goes_only_to_the_flow_that_parked(stack):
    trigger = stack.send("pair", {"do": "fail"})
    assert {r["flow"]: r["status"] for r in stack.settled(trigger)["runs"]} == {
        "pair": "ERROR",
        "partner": "SUCCESS",
    }
    (new,) = stack.post("triggers/replay", json={"ids": [trigger]})["items"][0]["triggerIds"]
    assert [run["flow"] for run in stack.settled(new)["runs"]] == ["pair"]
    assert len(stack.journal(flow="partner")) == 1


def test_triggers_are_discarded_from_anywhere_in_a_queue(stack):
    stack.post("flows/dropped/deactivate")
    ids = [stack.send("dropped") for _ in range(10)]
    assert stack.post("triggers/discard", json={"ids": [ids[0], ids[3], ids[4]]})["count"] == 3
    since = stack.get(f"triggers/{ids[8]}")["receivedAt"]
    assert "Discarded: 2" in stack.cli(
        "discard", "--flow", "dropped", "--since", since, typed="y\n"
    )
    kept = [ids[n] for n in (1, 2, 5, 6, 7)]
    assert stack.get("flows/dropped")["waiting"] == stack.get("webhooks/dropped")["waiting"] == 5
    assert [
        t["id"] for t in stack.get("triggers", flow="dropped", status="QUEUED")["items"]
    ] == kept[::-1]
    stack.post("flows/dropped/activate")
    stack.settled(last := stack.send("dropped"))
    assert [start["id"] for start in stack.journal("start", flow="dropped")] == [*kept, last]
    counts = stack.get("flows/dropped")["counts"]
    assert (counts["SKIPPED"], counts["SUCCESS"], counts["QUEUED"]) == (5, 6, 0)


def test_a_delayed_trigger_is_discarded_and_wrong_selections_are_refused(stack):
    delayed = stack.called("called", delayMinutes=5)
    stack.post("triggers/discard", json={"status": "SCHEDULED"})
    assert stack.get(f"triggers/{delayed}")["status"] == "SKIPPED"
    assert stack.get("flows/called")["counts"]["SCHEDULED"] == 0
    done = stack.settled(stack.send("again"))["id"]
    for status, verb, selection in [
        (400, "discard", {}),
        (400, "replay", {"status": "DONE"}),
        (404, "replay", {"ids": ["nope"]}),
        (409, "discard", {"ids": [done]}),
    ]:
        assert stack.admin("POST", f"triggers/{verb}", json=selection).status_code == status


def test_when_skips_what_does_not_match(stack):
    cases = [
        ("a", b'{"n": 1}'),
        ("b", b'{"n": 1.0}'),
        ("c", b'{"n": 1}'),
        ("a", b"{}"),
        ("c", b"{"),
    ]
    ids = [stack.send("filtered", content=body, headers={"X-Kind": kind}) for kind, body in cases]
    assert [stack.settled(i)["status"] for i in ids] == ["SUCCESS"] * 2 + ["SKIPPED"] * 3
    assert "`when`" in stack.settled(ids[2])["reason"]


def test_a_throttle_holds_across_lanes(stack):
    stack.post("flows/throttled/deactivate")
    ids = [stack.send("throttled", {"key": n}) for n in range(40)]
    began = time.time()
    stack.post("flows/throttled/activate")
    assert {stack.settled(i)["status"] for i in ids} == {"SUCCESS"}
    assert max(start["time"] for start in stack.journal("start", flow="throttled")) > began + 1.7


def test_what_when_skips_takes_no_turn_under_the_throttle(stack):
    for size in (0, 100_000):
        assert stack.settled(stack.send("choosy", {"pad": "x" * size}))["status"] == "SKIPPED"
    stack.post("flows/choosy/deactivate")
    ids = [stack.send("choosy", {"n": n}) for n in (0, 0, 1, 0, 1)]
    stack.post("flows/choosy/activate")
    assert [stack.settled(i)["status"] for i in ids[:4]] == [*["SKIPPED"] * 2, "SUCCESS", "SKIPPED"]
    until(lambda: "throttle" in (stack.get(f"triggers/{ids[4]}")["waitingFor"] or ""))


def test_a_throttled_tick_takes_its_whole_share_and_no_more(project):
    paced = flow("paced", 'throttle = "2/3s"', "max_cycles = 3", 'schedule = { every = "9h" }')
    stack = project(paced).up()
    for _ in range(4):
        stack.send("paced")
    stack.apply(paced.replace("9h", "8s"))
    first_tick = datetime.fromisoformat(stack.get("flows/paced")["nextRun"]).timestamp()
    until(lambda: len(stack.journal("start")) == 4, 40)
    *_, third, fourth = (start["time"] - first_tick for start in stack.journal("start"))
    assert 2.5 < third < 8 <= fourth


def test_lanes_run_side_by_side_and_keep_the_order_of_each_key(stack):
    (stack.folder / "hold").touch()
    keys = ["a", "b", "c", 1, 2, 3, None]
    sent = [
        (key, stack.send("lanes", {"key": key, "do": "hang", "while": "hold"})) for key in keys * 5
    ]
    until(lambda: stack.get("flows/lanes")["counts"]["RUNNING"] >= 3)
    rekeyed = TOML.replace(flow("lanes", webhook=LANES), flow("lanes", webhook=LANES + "0"))
    assert "--discard-waiting" in stack.apply(rekeyed, ok=False)
    (stack.folder / "hold").unlink()
    assert {stack.settled(trigger)["status"] for _, trigger in sent} == {"SUCCESS"}
    story = [(e["id"], e["what"]) for e in stack.journal(flow="lanes") if e["what"] != "end"]
    for key in keys:
        ids = [trigger for k, trigger in sent if k == key]
        assert [e for e in story if e[0] in ids] == [
            (i, what) for i in ids for what in ("start", "commit")
        ]
    until(lambda: not stack.get("runs", flow="lanes", status="RUNNING")["items"])
    stack.cli("apply")
    assert stack.settled(stack.send("lanes", {"key": "a"}))["status"] == "SUCCESS"


def test_a_flow_with_many_stuck_lanes_leaves_workers_for_others(stack):
    (stack.folder / "hold").touch()
    for key in range(40):
        stack.send("hog", {"key": key, "do": "hang", "while": "hold"})
    until(lambda: stack.get("flows/hog")["counts"]["RUNNING"] == 4)
    assert stack.settled(stack.send("again"))["status"] == "SUCCESS"
    (stack.folder / "hold").unlink()
    until(lambda: stack.get("flows/hog")["counts"]["SUCCESS"] == 40)
