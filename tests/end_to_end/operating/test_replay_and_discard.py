"""Replays and discards where flows share a webhook, operators race, or flows go away."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.stack import DESCRIBE, TIDEGATE, flow
from tests.harness.waiting import until

PARK = 'on_error = "park"'
LANES = 'key = "json:key"\nlanes = 4'
RACED = (("start", "raced"), ("seen", "raced_too"))


def partner(name):
    return f'[flows.{name}_too]\nwebhook = "{name}"\nsteps = {DESCRIBE}\n'


TOML = "".join(
    [
        flow("changes", PARK),
        flow("scattered"),
        flow("ticks", PARK, 'schedule = { every = "1s" }'),
        flow("keyed", PARK, webhook=LANES),
        flow("retried", 'retry = { attempts = 2, delay = "1h" }', PARK),
        flow("raced", PARK),
        flow("halfway", PARK),
        flow("stops"),
        flow("twice", PARK),
        *map(partner, ("ticks", "keyed", "retried", "raced", "halfway", "stops", "twice")),
    ]
)


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(TOML).up("--workers", 4)


def runs(stack, trigger):
    return {run["flow"]: run["status"] for run in stack.get(f"triggers/{trigger}")["runs"]}


def failed_once(stack, hook, **script):
    """A trigger that the hook's own flow has parked, and whose replay will succeed."""
    (stack.folder / "broken").touch()
    trigger = stack.send(hook, {"do": "fail", "while": "broken", **script})
    until(lambda: stack.journal("rollback", id=trigger))
    until(lambda: runs(stack, trigger)[hook] == "ERROR")
    (stack.folder / "broken").unlink()
    return trigger


def replayed(stack, trigger, **more):
    reply = stack.post("triggers/replay", json={"ids": [trigger], **more})
    (new,) = reply["items"][0]["triggerIds"]
    return new


@contextlib.contextmanager
def asked(stack, *arguments):
    """The command, waiting at its question. Gives a function that answers yes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*TIDEGATE, *arguments], cwd=stack.folder, env=stack.env, text=True, **pipes
    ) as process:
        question = f"{arguments[0].capitalize()} 1 trigger?"
        assert process.stderr.read(len(question)) == question
        yield lambda: process.communicate("y\n", timeout=60)[0]


def test_a_discard_spares_what_was_parked_while_the_operator_was_asked(stack):
    stack.post("flows/changes/deactivate")
    trigger = stack.send("changes", {"do": "fail"})
    with asked(stack, "discard", "--flow", "changes", "--status", "queued") as confirm:
        stack.post("flows/changes/activate")
        until(lambda: runs(stack, trigger) == {"changes": "ERROR"})
        assert "Discarded: 0. Passed over: 1." in confirm()
    assert stack.get(f"triggers/{trigger}")["runs"][0]["parked"]


@pytest.mark.parametrize("by", [("--webhook", "raced"), ("--flow", "raced")])
def test_two_operators_with_the_same_filter_replay_once(stack, by):
    before = [len(stack.journal(what, flow=name)) for what, name in RACED]
    trigger = failed_once(stack, "raced")
    stack.settled(trigger)
    command = ("replay", *by, "--status", "error")
    with asked(stack, *command) as first, asked(stack, *command) as second:
        assert "Replayed: 1" in first()
        assert "Replayed: 0" in second()
    stack.settled(stack.send("raced"))
    assert [len(stack.journal(what, flow=name)) for what, name in RACED] == [
        before[0] + 3,
        before[1] + 2,
    ]
    selection = {"ids": [trigger], "flow": "raced", "dryRun": True}
    assert stack.post("triggers/replay", json=selection)["count"] == 1
    assert stack.post("triggers/replay", json=selection | {"once": True})["count"] == 0


def stopped_by(stack):
    """A trigger that has stopped one flow, while the other is switched off."""
    stack.post("flows/stops_too/deactivate")
    stack.post("flows/stops/activate")
    trigger = stack.send("stops", {"do": "fail"})
    until(lambda: not stack.get("flows/stops")["active"])
    return trigger


def test_an_unclear_discard_is_refused_with_the_choices(stack):
    trigger = stopped_by(stack)
    for selection in ({"ids": [trigger]}, {"webhook": "stops"}):
        refused = stack.admin("POST", "triggers/discard", json=selection)
        assert refused.status_code == 409
        assert "stops (stopped by it), stops_too (inactive)" in refused.json()["detail"]
    said = stack.cli("discard", trigger, "--yes", ok=False)
    assert "--flow stops, --flow stops_too or --all-flows" in said
    assert runs(stack, trigger) == {"stops": "QUEUED", "stops_too": "QUEUED"}
    assert f"{trigger} for stops\n" in stack.cli("discard", trigger, "--flow", "stops")
    stack.post("flows/stops_too/activate")
    until(lambda: runs(stack, trigger) == {"stops": "SKIPPED", "stops_too": "SUCCESS"})


def test_a_discard_is_for_all_flows_if_that_is_said_or_the_trigger_only_waits(stack):
    trigger = stopped_by(stack)
    behind = stack.send("stops")
    (item,) = stack.post("triggers/discard", json={"ids": [behind]})["items"]
    assert item["flows"] == ["stops", "stops_too"]
    stack.cli("discard", trigger, "--all-flows")
    for one in (trigger, behind):
        assert runs(stack, one) == {"stops": "SKIPPED", "stops_too": "SKIPPED"}


def test_a_replay_asks_before_it_repeats_what_only_one_flow_has_finished(stack):
    trigger = stopped_by(stack)
    stack.post("flows/stops_too/activate")
    until(lambda: runs(stack, trigger)["stops_too"] == "SUCCESS")
    assert stack.admin("POST", "triggers/replay", json={"ids": [trigger]}).status_code == 409
    with asked(stack, "replay", trigger) as confirm:
        # The question named one flow, so the other does not get the replay.
        stack.post("triggers/discard", json={"ids": [trigger]})
        new = confirm().split()[2]
    assert list(runs(stack, new)) == ["stops_too"]


def test_a_replay_names_the_earlier_one_and_asks(stack):
    trigger = failed_once(stack, "twice")
    stack.settled(trigger)
    first = stack.settled(replayed(stack, trigger))["id"]
    refused = stack.admin("POST", "triggers/replay", json={"ids": [trigger]})
    assert refused.status_code == 409
    for said in (refused.json()["detail"], stack.cli("replay", trigger, typed="n\n", ok=False)):
        assert f"already replayed as {first} for twice (SUCCESS)" in said
        assert "twice_too" not in said
    assert len(stack.get("triggers", webhook="twice")["items"]) == 2
    second = stack.cli("replay", trigger, "--flow", "twice", "--yes").split()[2]
    assert len({first, second, replayed(stack, trigger, flow="twice", again=True)}) == 3


def test_replays_at_the_same_moment_are_one(stack):
    selection = {"ids": [stack.settled(stack.send("twice"))["id"]]}
    with ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda _: stack.admin("POST", "triggers/replay", json=selection), "abcd")
        )
    assert {reply.status_code for reply in replies} <= {200, 409}
    assert len({r.json()["items"][0]["triggerIds"][0] for r in replies if r.is_success}) == 1


def test_error_finds_a_parked_trigger_that_another_flow_has_yet_to_take(stack):
    stack.post("flows/halfway_too/deactivate")
    trigger = failed_once(stack, "halfway")
    found = stack.get("triggers", webhook="halfway", status="ERROR")["items"]
    assert [t["id"] for t in found] == [trigger]
    assert stack.settled(replayed(stack, trigger, status="ERROR"))["status"] == "SUCCESS"

    other = failed_once(stack, "halfway")
    stack.cli("discard", "--webhook", "halfway", "--status", "queued", "--yes")
    assert runs(stack, other) == {"halfway": "ERROR", "halfway_too": "SKIPPED"}


def test_a_replay_for_one_flow_keeps_the_order_of_its_key(stack):
    keys = "abcd"
    parked = [failed_once(stack, "keyed", key=key) for key in keys]
    stack.post("flows/keyed/deactivate")
    stack.post("flows/keyed_too/deactivate")
    orders = [
        [
            stack.send("keyed", {"key": key, "sleep": 0.2}),
            replayed(stack, trigger, flow="keyed"),
            stack.send("keyed", {"key": key}),
        ]
        for key, trigger in zip(keys, parked, strict=True)
    ]
    assert runs(stack, orders[0][1]) == {"keyed": "QUEUED"}
    stack.post("flows/keyed/activate")
    stack.post("flows/keyed_too/activate")
    for order in orders:
        assert [stack.settled(t)["status"] for t in order] == ["SUCCESS"] * 3
        assert [e["id"] for e in stack.journal("start") if e["id"] in order] == order
        assert runs(stack, order[1]) == {"keyed": "SUCCESS"}
    until(lambda: stack.get("flows/keyed_too")["counts"]["SUCCESS"] == 12)
    assert len(stack.journal(flow="keyed_too")) == 12
    assert stack.get("webhooks/keyed")["waiting"] == 0


def test_a_scheduled_flow_takes_its_replay_on_a_tick_and_passes_over_anothers(stack):
    trigger = failed_once(stack, "ticks")
    stack.settled(trigger)
    stack.post("flows/ticks/deactivate")
    foreign, own = replayed(stack, trigger, flow="ticks_too"), replayed(stack, trigger)
    stack.apply(TOML.replace('every = "1s"', 'every = "1h"'))
    stack.post("flows/ticks/activate")
    assert stack.settled(stack.post("flows/ticks/runs")["triggerId"])["status"] == "SUCCESS"
    assert runs(stack, own) == {"ticks": "QUEUED"}
    stack.apply(TOML)
    assert stack.settled(own)["status"] == "SUCCESS"
    assert runs(stack, foreign) == {"ticks_too": "SUCCESS"}
    assert not stack.journal(id=foreign, flow="ticks")
    until(lambda: stack.get("webhooks/ticks")["waiting"] == 0)


def test_passing_over_a_replay_keeps_the_retry_of_the_trigger_behind_it(stack):
    done = stack.settled(stack.send("retried"))["id"]
    stack.post("flows/retried/deactivate")
    stack.send("retried")
    replayed(stack, done, flow="retried_too")
    failing = stack.send("retried", {"do": "fail"})
    stack.post("flows/retried/activate")
    until(lambda: stack.journal("rollback", id=failing))
    until(lambda: stack.get("flows/retried")["waiting"] == 1)
    stack.settled(stack.post("flows/retried/runs")["triggerId"])
    assert len(stack.journal("start", id=failing)) == 1


def test_status_stays_right_after_scattered_discards(stack):
    stack.post("flows/scattered/deactivate")
    stack.apply(TOML.replace(flow("scattered"), flow("scattered", 'schedule = { every = "9h" }')))
    stack.post("flows/scattered/activate")
    ids = [stack.send("scattered") for _ in range(40)]
    stack.post("triggers/discard", json={"ids": ids[::2]})
    items = stack.get("triggers", flow="scattered", limit=20)["items"]
    assert stack.post("triggers/discard", json={"flow": "scattered", "dryRun": True})["count"] == 20
    assert [t["waitingFor"] for t in items[::2]] == [
        f"{n} earlier triggers" for n in range(19, 9, -1)
    ]
    assert {t["status"] for t in items[1::2]} == {"SKIPPED"}


def test_removing_a_flow_ends_its_parked_triggers(stack):
    toml = (stack.folder / "tidegate.toml").read_text()
    stack.apply(toml + flow("removed", PARK))
    trigger = failed_once(stack, "removed")
    stack.apply(toml, "--discard-waiting")
    until(lambda: runs(stack, trigger) == {"removed": "SKIPPED"})
    assert stack.get(f"triggers/{trigger}")["reason"] == "its flow was removed"
    stack.apply(toml + flow("removed", PARK))
    assert "neither waits nor is parked" in stack.cli("discard", trigger, ok=False)
    assert json.loads(stack.cli("discard", "--flow", "removed", "--json"))["count"] == 0
