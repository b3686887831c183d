"""Flows that sleep, or wait for a delivery."""

import os
import shutil
import signal
import tomllib
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from tests.harness.stack import flow, with_shop_steps
from tests.harness.waiting import until

KEY = 'key = "json:order"'
PAYMENTS = f'[webhooks.payments]\npath = "payments"\npublic = true\nlanes = 2\n{KEY}\n'


def cart(more="", before=""):
    return f"""[{before} {{ python = "shop:set_total" }},
      {{ name = "paid", wait_for = {{ webhook = "payments", key = "${{trigger.json.order}}", timeout = "${{trigger.json.for}}"{more} }} }},
      {{ python = "shop:mark", args.what = "remind", unless = "${{steps.paid}}" }},
      {{ python = "shop:mark", args = {{ what = "ship", amount = "${{steps.paid.json.amount}}" }}, if = "${{steps.paid}}" }},
      {{ python = "shop:measure" }},
    ]"""  # noqa: E501


NAP = """[{ python = "shop:mark", args.what = "before" }, { name = "nap", sleep = "${trigger.json.for}" },
    { python = "shop:fail_while", args.name = "down" }, { python = "shop:mark" }]"""  # noqa: E501
PROJECT = (
    PAYMENTS
    + flow("carts", "concurrency = 20", webhook=KEY, steps=cart())
    + flow("late", steps=cart(', lookback = "1h"'))
    + flow("naps", 'on_error = "park"', steps=NAP)
    + flow("both", steps=NAP)
    + '[flows.both_too]\nwebhook = "both"\nsteps = [{ python = "scripted:step" }]\n'
    + flow("parent", 'on_error = "park"', steps='[{ flow = "child", wait = true }]')
    + '[flows.child]\nsteps = [{ sleep = "1d" }]\n'
    + flow("sets", 'on_error = "park"', steps='[{ python = "shop:not_json" }, { sleep = "1s" }]')
)


@pytest.fixture(scope="module")
def stack(module_project):
    return with_shop_steps(module_project(PROJECT)).up()


def paused(stack, hook, **body):
    trigger_id = stack.send(hook, {"for": "3d"} | body)
    until(lambda: stack.get(f"triggers/{trigger_id}")["status"] == "SCHEDULED")
    return trigger_id


def did(stack, trigger_id):
    return [entry["what"] for entry in stack.journal(id=trigger_id)]


def listed(stack, **wanted):
    return [item["id"] for item in stack.get("triggers", **wanted)["items"]]


def test_every_waiter_gets_the_delivery_and_nothing_before_the_pause_runs_again(stack):
    first, second = (paused(stack, "carts", order=1042) for _ in range(2))
    other = paused(stack, "carts", order=1043)
    status = stack.get(f"triggers/{first}")
    assert status["waitingFor"].startswith('a delivery to "payments" in step "paid", until 20')
    assert did(stack, first) == ["set_total", "commit"]
    assert 'Waiting for a delivery to "payments" whose key is 1042' in [
        line["message"] for line in status["log"]
    ]
    assert listed(stack, flow="carts", status="SCHEDULED") == [other, second, first]
    assert stack.get("flows/carts")["paused"] == 3

    payment = stack.send("payments", {"order": "1042", "amount": 19.9})
    for waiter in (first, second):
        done = stack.settled(waiter)
        assert done["status"] == "SUCCESS"
        assert did(stack, waiter) == ["set_total", "commit", "ship", "sizes"]
        assert [s["way"] for s in done["attempts"][1]["steps"]] == [
            "journal",
            "journal",
            "passed over",
            "ran",
            "ran",
        ]
    (shipped,) = stack.journal("ship", id=first)
    assert (shipped["args"], shipped["variables"]) == ({"amount": "19.9"}, {"total": 42})
    assert listed(stack, flow="carts") == [other, second, first]
    assert listed(stack, flow="carts", status="SUCCESS") == [second, first]
    assert stack.get(f"triggers/{payment}")["status"] == "SUCCESS"
    assert stack.get("webhooks/payments")["waiting"] == 0
    assert "payments" not in stack.findings()


def test_a_delivery_counts_from_the_trigger_on_or_from_the_lookback(stack):
    stack.send("payments", {"order": 7, "amount": 1})
    too_early = stack.send("carts", {"order": 7, "for": "300ms"})
    looked_back = stack.send("late", {"order": 7, "for": "3d"})
    stack.cli("deactivate", "late")
    before_its_step = stack.send("late", {"order": 8, "for": "0s"})
    for amount in (2, 3):
        stack.send("payments", {"order": 8, "amount": amount})
    stack.cli("activate", "late")
    assert all(
        stack.settled(one)["status"] == "SUCCESS"
        for one in (too_early, looked_back, before_its_step)
    )
    assert did(stack, too_early)[2] == "remind"
    assert stack.journal("ship", id=looked_back)[0]["args"] == {"amount": 1}
    assert stack.journal("ship", id=before_its_step)[0]["args"] == {"amount": 2}


def test_a_paused_trigger_holds_no_key_and_wakes_at_its_time(stack):
    wakes_at = datetime.now(UTC) + timedelta(seconds=5)
    slow = stack.send("naps", {"for": wakes_at.isoformat()})
    quick = stack.send("naps", {"for": "1ms"})
    assert [stack.settled(one)["status"] for one in (slow, quick)] == ["SUCCESS"] * 2
    (ended,), (overtook,) = stack.journal("mark", id=slow), stack.journal("mark", id=quick)
    assert overtook["time"] < ended["time"] >= wakes_at.timestamp()


def test_a_webhook_s_other_flow_runs_it_once_and_a_discard_ends_the_pause(stack):
    woken, dropped = stack.send("both", {"for": "100ms"}), paused(stack, "both")
    assert [run["status"] for run in stack.settled(woken)["runs"]] == ["SUCCESS"] * 2
    assert len(stack.journal("start", id=woken)) == 1
    assert stack.post("triggers/discard", json={"ids": [dropped]})["count"] == 1
    runs = {run["flow"]: run["status"] for run in stack.get(f"triggers/{dropped}")["runs"]}
    assert runs == {"both": "SKIPPED", "both_too": "SUCCESS"}
    counts = stack.get("flows/both")["counts"]
    assert (counts["SCHEDULED"], counts["SKIPPED"], counts["SUCCESS"]) == (0, 1, 1)


def test_a_trigger_parked_after_its_pause_is_replayed_from_there(stack):
    (stack.folder / "down").touch()
    order = stack.send("naps", {"for": "1ms"})
    assert stack.settled(order)["runs"][0]["parked"]
    (stack.folder / "down").unlink()
    (replay,) = stack.post("triggers/replay", json={"ids": [order]})["items"][0]["triggerIds"]
    assert stack.settled(replay)["status"] == "SUCCESS"
    assert did(stack, replay) == ["mark"]


@pytest.mark.parametrize(
    ("hook", "time", "error"),
    [
        ("naps", "tomorrow", 'step 2 (nap): "tomorrow" is neither a duration'),
        ("naps", "367d", 'step 2 (nap): "367d" is more than 366 days ahead'),
        (
            "sets",
            "",
            "step 2 (sleep 1s): cannot pause, because the result of step 1 (shop:not_json)",
        ),
    ],
)
def test_what_cannot_pause_fails_by_name(stack, hook, time, error):
    assert stack.settled(stack.send(hook, {"for": time}))["lastError"].startswith(error)


def test_a_step_that_waits_for_a_paused_flow_fails_when_that_is_discarded(stack):
    parent = stack.send("parent", {})
    (child,) = until(lambda: listed(stack, flow="child", status="SCHEDULED"))
    stack.post("triggers/discard", json={"ids": [child]})
    assert stack.settled(parent)["lastError"].endswith(f"trigger {child} was discarded")


def test_an_apply_keeps_the_pause_by_name_and_removes_it_only_with_consent(project):
    def toml(steps):
        return PAYMENTS + flow("carts", webhook=KEY, steps=steps)

    stack = with_shop_steps(project(toml(cart()))).up()
    first, second, third = (paused(stack, "carts", order=n) for n in (1, 2, 3))
    stack.apply(toml(cart(before='{ python = "shop:mark" }, { sleep = "1d" },')))
    stack.send("payments", {"order": 1, "amount": 5})
    assert stack.settled(first)["status"] == "SUCCESS"
    assert did(stack, first) == ["set_total", "commit", "ship", "sizes"]

    renamed_hook = (
        toml(cart())
        .replace("webhooks.payments", "webhooks.pay")
        .replace('webhook = "payments"', 'webhook = "pay"')
    )
    assert 'triggers (2) are paused for a delivery to "payments"' in stack.apply(
        renamed_hook, ok=False
    )
    stack.post("flows/carts/deactivate")
    stack.send("payments", {"order": 3})
    until(lambda: stack.get(f"triggers/{third}")["status"] == "QUEUED")
    without = toml('[{ python = "shop:mark" }]')
    assert 'paused in the step "paid" of flow "carts"' in stack.apply(without, ok=False)
    stack.post("triggers/discard", json={"ids": [second]})
    assert 'under way to or from the pause "paid"' in stack.apply(without, ok=False)
    stack.apply(without, "--force")

    # The flow's successor gets the delivery that waits, but has no use for the woken trigger.
    fresh, renamed = stack.send("carts", {}), without.replace("[flows.carts]", "[flows.baskets]")
    assert "--discard-waiting" in stack.apply(renamed, ok=False)
    stack.apply(renamed, "--discard-waiting")
    assert [stack.settled(one)["status"] for one in (third, fresh)] == ["SKIPPED", "SUCCESS"]


def test_removing_a_pause_drops_those_that_wait_in_it_and_those_that_have_woken(project):
    stack = with_shop_steps(project(PAYMENTS + flow("carts", steps=cart()))).up()
    asleep, woken = (paused(stack, "carts", order=n) for n in (1, 2))
    stack.post("flows/carts/deactivate")
    stack.send("payments", {"order": 2})
    until(lambda: stack.get(f"triggers/{woken}")["status"] == "QUEUED")
    fresh = stack.send("carts", {})
    stack.apply(PAYMENTS + flow("carts", steps='[{ python = "shop:mark" }]'), "--discard-waiting")
    stack.post("flows/carts/activate")
    assert stack.settled(asleep)["reason"] == "an apply removed what it was paused for"
    assert [stack.settled(one)["status"] for one in (woken, fresh)] == ["SKIPPED", "SUCCESS"]


def test_apply_asks_before_a_partly_done_trigger_repeats_or_misses_a_step(project):
    done = '{ name = "done", command = ["true"], once = true }'
    down = '{ name = "last", python = "shop:fail_while", args.name = "down" }'
    hang = '{ name = "last", python = "shop:hang_while", args.name = "down" }'
    flows = {
        "held": flow("held", webhook=KEY, steps=f"[{done}, {down}]"),
        "parked": flow("parked", 'on_error = "park"', steps=f"[{done}, {down}]"),
        "running": flow("running", steps=f"[{done}, {hang}]"),
        "asleep": flow("asleep", steps=f'[{done}, {{ sleep = "1d" }}, {down}]'),
    }
    stack = with_shop_steps(project("".join(flows.values()))).up()
    (stack.folder / "down").touch()
    sent = {name: stack.send(name, {"order": 1}) for name in flows}
    assert all(stack.settled(sent[name])["lastError"] for name in ("held", "parked"))
    until(lambda: stack.get(f"triggers/{sent['asleep']}")["status"] == "SCHEDULED")

    def objection(name, old, new):
        changed = tomllib.loads("".join((flows | {name: flows[name].replace(old, new)}).values()))
        # Dropping what a change strands is no consent to repeating steps.
        flags = {"dryRun": True, "discardWaiting": True}
        return stack.admin("POST", "apply", params=flags, json=changed).json().get("detail")

    for name in flows:
        assert 'the step "done"' in until(partial(objection, name, '"done"', '"made"'))
        assert objection(name, '"last"', '"final"') is None
    handed_on = objection("held", "[flows.held]", "[flows.holds]")
    assert "the next flow would do those steps again" in handed_on
    assert objection("held", flows["held"], "") is None
    moved = (f'{{ sleep = "1d" }}, {down}', f'{down}, {{ sleep = "1d" }}')
    assert 'the step "last"' in objection("asleep", *moved)
    stack.post("flows/parked/deactivate")
    stack.post("triggers/replay", json={"ids": [sent["parked"]]})
    assert 'the step "done"' in objection("parked", '"done"', '"made"')
    stack.apply("".join(flows.values()).replace('"done"', '"made"'), "--force")


def test_pauses_and_journals_outlast_retention_a_crash_and_a_restore(project, tmp_path):
    held = """[{ python = "shop:charge" }, { python = "shop:fail_while", args.name = "down" }]"""
    toml = (
        '[policies]\npayload_retention = "1s"\nhistory_retention = "2s"\n'
        + PAYMENTS
        + flow("carts", webhook=KEY, steps=cart())
        + flow("late", steps=cart())
        + flow("holds", webhook=KEY, steps=held)
    )
    stack = with_shop_steps(project(toml)).up()
    (stack.folder / "down").touch()
    stuck = stack.send("holds", {"order": 1})
    large = paused(stack, "carts", order=1, padding="x" * 200_000)
    woken = paused(stack, "late", order=3)
    stack.post("flows/late/deactivate")
    stack.send("payments", {"order": 3, "amount": 1, "padding": "z" * 100_000})
    passing = stack.send("carts", {"order": 2, "for": "1ms"})
    until(lambda: stack.admin("GET", f"triggers/{passing}").status_code == 404)
    assert stack.get(f"triggers/{large}")["status"] == "SCHEDULED"
    assert len(stack.admin("GET", f"triggers/{large}/payload").content) > 200_000
    stack.apply(toml.replace('"1s"', '"1h"').replace('"2s"', '"1h"'))
    os.kill(stack.pid("serve scheduler"), signal.SIGKILL)
    stack.cli("backup", tmp_path / "backup.zip")
    stack.stop()
    shutil.rmtree(stack.data / "broker")
    stack.cli("restore", tmp_path / "backup.zip")
    stack.up()

    assert until(lambda: stack.get(f"triggers/{large}"))["status"] == "SCHEDULED"
    stack.send("payments", {"order": 1, "amount": 1, "padding": "y" * 300_000})
    assert stack.settled(large)["status"] == "SUCCESS"
    (sizes,) = stack.journal("sizes", id=large)
    assert sizes["own"] > 200_000 and sizes["paid"] > 300_000
    stack.post("flows/late/activate")
    assert until(lambda: stack.journal("sizes", id=woken))[0]["paid"] > 100_000
    (stack.folder / "down").unlink()
    stack.post(f"triggers/{stuck}/retry")
    until(lambda: stack.get(f"triggers/{stuck}")["status"] == "SUCCESS")
    assert len(stack.journal("paid", id=stuck)) == 2
