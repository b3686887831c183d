"""Labels, text search, the one filter, and erasure."""

import base64
import json
import shutil

import pytest

from tests.harness.stack import ADMIN_TOKEN, flow, with_shop_steps
from tests.harness.waiting import until
from tidegate.client import Client

LABELS = 'key = "json:customer"\nlabels = { customer = "json:customer", mark = "json:mark" }'
REMEMBER = '{ name = "remember", python = "shop:remember" }'
RESULT = 'result = "${steps.remember}"'
NAP = f'[{REMEMBER}, {{ sleep = "1h" }}]'
TOML = "".join(
    [
        f"[topics.seen]\n{LABELS}\n",
        '[flows.alarm]\nsteps = [{ python = "shop:mark" }]\n',
        flow(
            "holds",
            RESULT,
            "concurrency = 9",
            'on_failure = "alarm"',
            steps=f"[{REMEMBER}]",
            webhook=LABELS,
        ),
        flow("parks", 'on_error = "park"', steps=f"[{REMEMBER}]", webhook=LABELS),
        flow("stops", 'on_error = "stop"', steps=f"[{REMEMBER}]", webhook=LABELS),
        flow(
            "pairs",
            'batch = { size = 2, max_wait = "1h" }',
            'result = "${steps.all}"',
            'on_failure = "alarm"',
            steps='[{ name = "all", python = "shop:remember_all" }]',
            webhook=LABELS,
        ),
        f'[flows.singles]\nwebhook = "pairs"\nsteps = [{REMEMBER}]\n',
        flow("naps", steps=NAP, webhook=LABELS),
        flow("batches", RESULT, "batch.size = 2", steps=f"[{REMEMBER}]", webhook=LABELS),
    ]
)


@pytest.fixture(scope="module")
def stack(module_project):
    return with_shop_steps(module_project(TOML)).up()


def found(stack, **filters):
    with Client(stack.url, ADMIN_TOKEN) as client:
        return [trigger.id for trigger in client.triggers(**filters)]


def test_a_label_is_matched_exactly_and_stays_text(stack):
    odd = "x' OR 1=1; <b>:%"
    values = (1042, "10420", odd, "y" * 300)
    ids = [stack.send("holds", {"customer": value, "mark": "label"}) for value in values]
    assert found(stack, label="customer:1042") == found(stack, label="*:1042") == ids[:1]
    assert found(stack, label=["mark:label", f"customer:{odd}"]) == ids[2:3]
    assert found(stack, label="mark:label", limit=1) == ids[::-1]
    assert stack.settled(ids[3])["labels"] == {"customer": "y" * 255, "mark": "label"}
    assert "customer:1042" in stack.cli("status", "--label", "customer:1042", "--status", "success")
    assert "such as order:1042" in stack.admin("GET", "triggers?label=1042").text


def test_text_is_found_in_bodies_large_and_small_and_in_errors(stack):
    small = stack.send("parks", {"customer": 1, "mark": "Zoë/q"})
    large = stack.send("parks", {"customer": 1, "mark": "other", "pad": "x" * 99_000 + "zoë/q"})
    failed = stack.send("parks", {"customer": 1, "mark": "third", "fail": "refused"})
    stack.settled(failed)
    assert found(stack, q="ZOË/Q", limit=1) == [large, small]
    assert found(stack, q="refused for third", flow="parks") == [failed]
    assert found(stack, q="zoë/q", status="error") == []
    replayed = stack.post("triggers/replay", json={"q": "zoë/q", "ids": [small, failed]})
    assert [item["id"] for item in replayed["items"]] == [small]
    assert stack.settled(small)["replays"][0]["id"] == replayed["items"][0]["triggerIds"][0]
    stack.post("triggers/discard", json={"ids": [failed]})


def test_failures_are_grouped_and_a_group_is_dealt_with_at_once(stack):
    whys = ("no stock of 17", "no stock of 4", "unknown customer")
    ids = {
        name: [
            stack.send(name, {"customer": f"g{n}", "mark": "group", "fail": why})
            for n, why in enumerate(whys)
        ]
        for name in ("holds", "parks")
    }
    for one in (*ids["holds"], *ids["parks"]):
        stack.settled(one)
    groups = stack.get("failures")["items"]
    assert sorted((one["state"], one["count"]) for one in groups) == [
        ("held", 1),
        ("held", 2),
        ("parked", 1),
        ("parked", 2),
    ]
    cause = groups[0]["cause"]
    assert found(stack, cause=cause, held=True) == ids["holds"][1::-1]
    assert found(stack, parked=True) == ids["parks"][::-1]
    assert "Retried: 2." in stack.cli("retry", "--cause", cause, "--held", "--yes")
    until(lambda: [stack.settled(one)["runs"][0]["attempts"] for one in ids["holds"]] == [2, 2, 1])
    assert "Discarded: 2." in stack.cli("discard", "--cause", cause, "--parked", "--yes")
    assert "unknown customer" in stack.cli("failures", "--flow", "parks")
    assert stack.post("triggers/discard", json={"label": "mark:group"})["count"] == 4


def spellings(text):
    """The text itself, and the part of its base64 that does not depend on what is around it."""
    shifted = (base64.b64encode(b" " * shift + text.encode())[4:-4] for shift in range(3))
    return [text.encode(), *shifted]


def files_with(folder, text):
    def holds(path):
        try:
            content = path.read_bytes()
        except OSError:
            return False
        return any(spelling in content for spelling in spellings(text))

    return [str(path.relative_to(folder)) for path in folder.rglob("*") if holds(path)]


def test_an_erased_customer_is_in_no_answer_no_file_and_no_backup(stack, tmp_path):
    mark, other = "ada.lovelace@example.com", "bob.neighbour@example.com"

    def send(name, **more):
        return stack.send(name, {"customer": "ada", "mark": mark} | more)

    stack.post("flows/holds/deactivate")
    kept = stack.send("holds", {"customer": "bob", "mark": other, "seconds": 0.1})
    ids = [send("holds", seconds=0.1, emit=True), send("holds", pad=f"{mark} " * 9000)]
    stack.post("flows/holds/activate")
    ids += [send("naps", pad=f"{mark} " * 9000), send("batches", customer="both", mark="first")]
    shared = ids.pop()
    ids.append(send("batches", customer="both"))
    for one in (kept, *ids[:2], shared, ids[3]):
        assert stack.settled(one)["status"] == "SUCCESS"
    ids += stack.post("triggers/replay", json={"ids": ids[:1]})["items"][0]["triggerIds"]
    stack.post("flows/parks/deactivate")
    ids.append(send("parks"))
    until(lambda: len(found(stack, topic="seen", label=f"mark:{mark}")) == 2)
    until(lambda: stack.get(f"triggers/{ids[2]}")["status"] == "SCHEDULED")
    ids += found(stack, topic="seen")
    assert len(files_with(stack.data, mark)) >= 4

    question = stack.cli("erase", "--label", f"mark:{mark}", typed="n\n", ok=False)
    assert "Erase 8 triggers" in question and found(stack, q=mark)
    assert "Erased: 8." in stack.cli("erase", "--label", f"mark:{mark}", "--yes")

    def check():
        statuses = [stack.get(f"triggers/{one}") for one in ids]
        assert mark not in json.dumps(statuses) and all(one["erased"] for one in statuses)
        skipped = [one["id"] for one in statuses if one["status"] != "SUCCESS"]
        assert skipped == [ids[2], ids[5]]
        assert {stack.admin("GET", f"triggers/{one}/payload").status_code for one in ids} == {410}
        assert stack.settled(kept)["result"] == f"result {other}"
        assert stack.messages(kept).count(f"logged {other}") == 1
        assert stack.admin("GET", f"triggers/{shared}/payload").is_success

    check()
    assert files_with(stack.data, mark) == [] != files_with(stack.data, other)
    assert stack.admin("POST", "triggers/replay", json={"ids": ids[:1]}).status_code == 410
    stack.cli("backup", tmp_path / "backup.zip")
    shutil.unpack_archive(tmp_path / "backup.zip", tmp_path / "unpacked")
    assert files_with(tmp_path / "unpacked", mark) == []
    shutil.rmtree(stack.data / "projection")
    until(lambda: stack.admin("GET", "triggers/none").status_code == 404)
    check()
    stack.post("flows/parks/activate")
    assert stack.settled(send("parks", mark="later"))["status"] == "SUCCESS"
    assert "damaged" not in stack.findings()


def test_no_route_gives_an_erased_error(stack):
    mark = "carol.failing@example.com"
    with Client(stack.url, ADMIN_TOKEN) as client:
        stack.post("flows/naps/activate")
        start, _ = next(iter(client.events(types=["Acted"], after=0)))
        script = {"customer": "carol", "mark": mark, "fail": "refused"}
        ids = [stack.send(name, script) for name in ("holds", "parks", "stops")]
        behind = stack.send("holds", {"customer": "carol", "mark": "behind"})
        runs = [stack.settled(one)["runs"][0]["runId"] for one in ids]
        until(lambda: found(stack, flow="alarm", q=mark, status="SUCCESS"))
        until(lambda: mark in (stack.get("flows/stops")["reason"] or ""))
        assert client.erase(ids=ids).count == 4
        assert stack.settled(behind)["status"] == "SUCCESS"
        paths = ["flows", "doctor", "runs", "triggers", "failures", "flows/holds/held"]
        paths += [*(f"runs/{run}" for run in runs), *(f"triggers/{one}" for one in ids)]
        assert [path for path in paths if mark in stack.admin("GET", path).text] == []
        last = stack.send("naps", {"customer": "last", "mark": "last"})
        for _, event in client.events(after=start):
            assert mark not in json.dumps(event)
            if event["data"].get("triggerId") == last:
                break


@pytest.mark.parametrize("place", [0, 1])
def test_the_rest_of_a_held_batch_goes_on_without_an_erased_member(stack, place):
    marks = [f"first.of.{place}@example.com", f"second.of.{place}@example.com"]
    ids = [stack.send("pairs", {"customer": f"pair {place}", "mark": mark}) for mark in marks]
    assert marks[place] in stack.settled(ids[1])["lastError"]
    until(lambda: found(stack, flow="alarm", q=marks[place], status="SUCCESS"))
    assert stack.post("triggers/erase", json={"ids": [ids[place]]})["count"] == 2
    rest, mark = ids[1 - place], marks[1 - place]
    assert not found(stack, q=marks[place])
    stack.post("flows/pairs/activate")
    until(lambda: stack.get(f"triggers/{rest}")["status"] == "SUCCESS")
    status = stack.get(f"triggers/{rest}")
    assert status["result"] == [mark] and marks[place] not in json.dumps(status)
    assert f"logged {mark}" in stack.messages(rest)


def test_an_action_refuses_an_empty_value_and_names_an_unknown_id(stack):
    reply = stack.admin("POST", "triggers/erase", json={"flow": "holds", "q": ""})
    assert (reply.status_code, "q: is empty" in reply.text) == (400, True)
    known = stack.settled(stack.send("holds", {"customer": "known", "mark": "known"}))["id"]
    assert known in stack.cli("status", known[:16])
    assert "typo: there is no such trigger" in stack.cli(
        "erase", known[:16], "typo", "-y", ok=False
    )


def test_a_webhook_that_was_removed_and_added_again_has_all_of_its_deliveries(stack):
    ids = []
    for _ in range(2):
        stack.apply(TOML + flow("again", webhook=LABELS))
        ids.insert(0, stack.settled(stack.send("again", {"customer": "again"}))["id"])
        assert (
            found(stack, webhook="again") == found(stack, webhook="again", status="success") == ids
        )
        stack.apply(TOML)
