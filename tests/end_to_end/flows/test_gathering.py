"""`debounce` and `batch`."""

import contextlib
import json
import os
import signal

import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import ADMIN_TOKEN, flow, with_shop_steps
from tests.harness.waiting import until

KEY = 'key = "json:key"'
MEMBERS = '{ name = "n", python = "shop:members" }'
PARK = 'on_error = "park"'
WHEN = 'when = { "json:wanted" = true }'


def gathers(name, rule, *steps, more="", webhook=KEY):
    return flow(name, rule, more, steps=f"[{', '.join(steps)}]", webhook=webhook)


def toml(partner):
    post = f'{{ http.url = "{partner}/$NAME" }}'.replace
    down = '{ python = "shop:fail_while", args.name = "down" }'
    hang = '{ python = "shop:hang_while", args.name = "hang" }'
    three, cat = 'batch = { size = 3, max_wait = "1h" }', '{ command = ["cat"] }'

    def twice(name):
        second = '{ python = "shop:fail_while", args.name = "again" }'
        return MEMBERS, post("$NAME", name), down, post("$NAME", f"{name}-then"), second

    return "".join(
        [
            gathers("newest", 'debounce.quiet = "200ms"', MEMBERS, more=WHEN),
            gathers("threes", three, MEMBERS, more=f'{WHEN}\nresult = "${{steps.n}}"'),
            gathers(
                "bodies",
                'batch = { size = 6, max_wait = "1h" }',
                post("$NAME", "bodies"),
                cat,
                webhook="",
            ),
            gathers(
                "holds", three, post("$NAME", "holds"), MEMBERS, down, post("$NAME", "then"), hang
            ),
            gathers("parks", three, MEMBERS, down, more=PARK),
            gathers("resumes", "batch.size = 5", *twice("resumes"), more=PARK),
            gathers("many", 'batch = { size = 1010, max_wait = "1h" }', *twice("many"), more=PARK),
            gathers("splits", "batch.size = 3", *twice("splits"), more=PARK),
            gathers("hangs", "batch.size = 3", post("$NAME", "hangs"), MEMBERS, hang),
        ]
    )


@pytest.fixture(scope="module")
def stack(module_project, partner):
    return with_shop_steps(module_project(toml(partner.url), {"NO_PROXY": "*"})).up()


@contextlib.contextmanager
def while_there_is(stack, name):
    (stack.folder / name).touch()
    yield
    (stack.folder / name).unlink()


def as_backlog(stack, name, bodies):
    """However slowly they are sent, the flow finds them all at once."""
    stack.post(f"flows/{name}/deactivate")
    ids = [stack.send(name, body) for body in bodies]
    stack.post(f"flows/{name}/activate")
    return ids


def console_page(stack, path):
    return stack.http.get(path, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}).text


def batches(stack, member):
    return [cycle["ids"] for cycle in stack.journal("members") if member in cycle["ids"]]


def posts(partner, path):
    return [request for request in partner.requests if request.path == path]


def test_the_newest_that_matches_runs_and_the_older_ones_name_it(stack):
    large = {"key": 1, "wanted": False, "padding": "x" * 200_000}
    bodies = [*({"key": 1, "wanted": True},) * 3, large, {"key": 2, "wanted": True}]
    *older, newest, unwanted, other = as_backlog(stack, "newest", bodies)
    assert [stack.settled(one)["status"] for one in (newest, other)] == ["SUCCESS"] * 2
    assert stack.settled(unwanted)["reason"] == "it does not match `when`"
    for status in map(stack.settled, older):
        assert (status["status"], status["reason"]) == (
            "SKIPPED",
            f"superseded by trigger {newest}",
        )
        assert status["supersededBy"] == newest and not batches(stack, status["id"])
    replay = stack.post("triggers/replay", json={"ids": older[:1]})["items"][0]["triggerIds"][0]
    assert stack.settled(replay)["status"] == "SUCCESS"


def test_each_member_has_the_status_the_log_and_the_result_of_its_batch(stack):
    first, unwanted, second = (
        stack.send("threes", {"key": 1, "wanted": w}) for w in (True, False, True)
    )
    assert "a batch of 3" in stack.get(f"triggers/{second}")["waitingFor"]
    third = stack.send("threes", {"key": 1, "wanted": True, "padding": "x" * 200_000})
    for status in map(stack.settled, (first, second, third)):
        assert (status["status"], status["result"]) == ("SUCCESS", 3)
        assert status["runs"][0]["batch"] == first
        assert stack.messages(status["id"]).count("3 at once") == 1
    assert stack.settled(unwanted)["status"] == "SKIPPED"
    assert batches(stack, first) == [[first, second, third]]
    assert stack.journal("members", id=third)
    assert stack.get(f"runs/{status['runs'][0]['runId']}")["cycles"] == 1


def test_http_and_command_steps_get_an_array_of_any_kind_of_body(stack, partner):
    for body, kind in [
        (b'\xef\xbb\xbf{"total": 19.90}\n', "application/json"),
        ('{"name": "Zoë"}'.encode("latin-1"), "application/json; charset=latin-1"),
        (b"a=1&a=2&b=%C3%A9", "application/x-www-form-urlencoded"),
        (b'{"curl": "-d"}', "application/x-www-form-urlencoded"),
        (b"", "text/plain"),
        (b'1], "not JSON', "text/plain"),
    ]:
        last = stack.send("bodies", content=body, headers={"Content-Type": kind})
    assert stack.settled(last)["status"] == "SUCCESS"
    (request,) = posts(partner, "/bodies")
    form = {"a": ["1", "2"], "b": "é"}
    wanted = [{"total": "19.90"}, {"name": "Zoë"}, form, {"curl": "-d"}, '1], "not JSON']
    assert json.loads(request.body, parse_float=str) == wanted
    assert request.headers["Content-Type"] == "application/json"
    assert request.body.decode() in stack.messages(last)


def test_a_held_batch_goes_on_from_its_journal_without_what_was_discarded(stack, partner):
    with while_there_is(stack, "down"):
        ids = [stack.send("holds", {"key": 1}) for _ in range(4)]
        assert all("down is down" in stack.settled(one)["lastError"] for one in ids[:3])
    assert stack.get("flows/holds/held")["items"][0]["batch"] == 3
    assert f"failed batches: {ids[0]} (3)" in stack.cli("held", "holds")
    run = stack.get(f"triggers/{ids[0]}")["runs"][0]["runId"]
    page, flow_page = (console_page(stack, path) for path in (f"/runs/{run}", "/flows/holds"))
    assert ("a batch of 3" in page, "Cycle 2" in page, ids[2] in page) == (True, False, True)
    assert "first of 3" in flow_page and "It waits for a batch of 3, at most 1h." in flow_page
    noted = len(stored_events(stack.nats, "TIDEGATE_RUNS", "StepsJournalled"))
    with while_there_is(stack, "hang"):
        stack.post("triggers/discard", json={"ids": ids[:1]})
        until(lambda: stack.journal("hanging", id=ids[2]))
        until(lambda: len(stored_events(stack.nats, "TIDEGATE_RUNS", "StepsJournalled")) > noted)
        os.kill(stack.pid("serve runner"), signal.SIGKILL)
    until(lambda: stack.get(f"triggers/{ids[2]}")["status"] == "SUCCESS")
    assert batches(stack, ids[1]) == [ids[:3], ids[1:3], ids[1:3]]
    assert len(posts(partner, "/holds")) == len(posts(partner, "/then")) == 1
    assert [stack.get(f"triggers/{ids[n]}")["status"] for n in (0, 3)] == ["SKIPPED", "QUEUED"]


def test_a_parked_batch_is_replayed_as_a_batch(stack):
    with while_there_is(stack, "down"):
        ids = [stack.send("parks", {"key": 1}) for _ in range(3)]
        assert all(stack.settled(one)["runs"][0]["parked"] for one in ids)
    replayed = stack.post("triggers/replay", json={"flow": "parks", "status": "ERROR"})["items"]
    again = {item["id"]: item["triggerIds"][0] for item in replayed}
    assert stack.settled(again[ids[-1]])["status"] == "SUCCESS"
    assert batches(stack, again[ids[0]]) == [[again[one] for one in ids]]


def replay(stack, ids, **more):
    items = stack.post("triggers/replay", json={"ids": ids, **more})["items"]
    return [item["triggerIds"][0] for item in items]


def parked(stack, name, bodies):
    with while_there_is(stack, "down"):
        ids = as_backlog(stack, name, bodies)
        assert all(stack.settled(one)["runs"][0]["parked"] for one in ids[-2:])
    return ids


def posted(partner, path, key):
    """Gives the number of members, and the idempotency key, of each request for this key."""
    counts = ((r.body.count(key.encode()), r) for r in posts(partner, path))
    return [(count, r.headers["Idempotency-Key"]) for count, r in counts if count]


def test_a_batch_that_is_replayed_whole_goes_on_from_its_journal_among_other_deliveries(
    stack, partner
):
    ids = parked(stack, "resumes", [{"key": "whole"}] * 3)
    with while_there_is(stack, "again"):
        second = replay(stack, ids)
        assert all("again is down" in stack.settled(one)["lastError"] for one in second)
    stack.post("flows/resumes/deactivate")
    before, third = stack.send("resumes", {"key": "whole"}), replay(stack, second)
    after = stack.send("resumes", {"key": "whole"})
    stack.post("flows/resumes/activate")
    assert {stack.settled(one)["status"] for one in (before, *third, after)} == {"SUCCESS"}
    assert batches(stack, third[0]) == [third]
    for path in ("/resumes", "/resumes-then"):
        assert [count for count, _ in posted(partner, path, "whole")] == [3, 1, 1]


def test_the_command_replays_a_large_batch_in_one_piece(stack, partner):
    ids = parked(stack, "many", [{"key": "large"}] * 1010)
    stack.cli("replay", "--flow", "many", "--parked", "--yes")
    assert (
        stack.settled(stack.get(f"triggers/{ids[-1]}")["replays"][0]["id"])["status"] == "SUCCESS"
    )
    for path in ("/many", "/many-then"):
        assert [count for count, _ in posted(partner, path, "large")] == [1010]


def test_a_part_of_a_batch_starts_from_the_first_step_once_the_operator_has_agreed(stack, partner):
    ids = parked(stack, "splits", [{"key": "part"}] * 3)
    refused = stack.admin("POST", "triggers/replay", json={"ids": ids[:2]})
    assert (refused.status_code, "only 2 of them" in refused.text) == (409, True)
    stack.post("flows/splits/deactivate")
    part = replay(stack, ids[:2], again=True)
    stack.post("flows/splits/activate")
    assert stack.settled(part[-1])["status"] == "SUCCESS"
    (_, old_key), (count, new_key) = posted(partner, "/splits", "part")
    assert (count, new_key != old_key) == (2, True)


def test_a_batch_that_is_replayed_from_the_start_gets_new_keys(stack, partner):
    ids = parked(stack, "splits", [{"key": "afresh"}] * 3)
    assert stack.settled(replay(stack, ids, fromStart=True)[-1])["status"] == "SUCCESS"
    keys = [key for _, key in posted(partner, "/splits", "afresh")]
    assert len(set(keys)) == len(keys) > 1


def test_a_parked_batch_s_journal_outlasts_retention_and_is_erased_with_a_replay(
    project,
):
    steps = ('{ python = "shop:charge" }', '{ python = "shop:fail_while", args.name = "down" }')
    toml = '[policies]\npayload_retention = "1s"\nhistory_retention = "2s"\n' + flow("clock")
    kept = gathers("kept", "batch.size = 2", *steps, more=PARK)
    stack = with_shop_steps(project(toml + kept)).up()

    def outlast_retention():
        passing = stack.send("clock")
        until(lambda: stack.admin("GET", f"triggers/{passing}").status_code == 404)

    ids = parked(stack, "kept", [{"key": 1}] * 2)
    outlast_retention()
    stack.post("flows/kept/deactivate")
    last = replay(stack, ids)[-1]
    outlast_retention()
    with while_there_is(stack, "down"):
        stack.post("flows/kept/activate")
        until(lambda: stack.get(f"triggers/{last}")["status"] == "ERROR")
    assert stack.journal("receipts", id=last) and len(stack.journal("paid")) == 2

    until(lambda: stack.admin("GET", f"triggers/{ids[0]}").status_code == 404)
    stack.apply(toml.replace('"1s"', '"1h"').replace('"2s"', '"1h"') + kept)
    assert stored_events(stack.nats, "TIDEGATE_RUNS", "StepsJournalled")
    stack.post("triggers/erase", json={"ids": [last]})
    assert not stored_events(stack.nats, "TIDEGATE_RUNS", "StepsJournalled")


def test_a_trigger_that_was_parked_before_its_flow_made_batches_keeps_its_journal(project):
    steps = ('{ python = "shop:charge" }', '{ python = "shop:fail_while", args.name = "down" }')
    stack = with_shop_steps(project(gathers("late", "", *steps, more=PARK))).up()
    ids = parked(stack, "late", [{"key": 1}] * 2)
    stack.apply(gathers("late", "batch.size = 2", *steps, more=PARK))
    assert [stack.settled(one)["status"] for one in replay(stack, ids)] == ["SUCCESS"] * 2
    assert len(stack.journal("paid")) == 4


def test_any_member_cancels_its_batch(stack):
    with while_there_is(stack, "hang"):
        ids = as_backlog(stack, "hangs", [{"key": "cancelled"}] * 2)
        stack.post(f"runs/{stack.running(ids[1])}/cancel", params={"triggerId": ids[1]})
        assert [stack.settled(one)["status"] for one in ids] == ["CANCELLED"] * 2


def test_a_short_batch_keeps_its_members_when_its_runner_is_killed(stack, partner):
    with while_there_is(stack, "hang"):
        ids = as_backlog(stack, "hangs", [{"key": "killed"}] * 2)
        until(lambda: batches(stack, ids[0]))
        later = stack.send("hangs", {"key": "killed"})
        os.kill(stack.pid("serve runner"), signal.SIGKILL)
        until(lambda: len(batches(stack, ids[0])) == 2)
    assert stack.settled(later)["status"] == "SUCCESS"
    assert batches(stack, ids[0]) == [ids, ids]
    sent = {
        (r.headers["Idempotency-Key"], r.body.count(b"killed")) for r in posts(partner, "/hangs")
    }
    assert sorted(count for _, count in sent if count) == [1, 2]
