"""Steps that are not repeated, the values that pass between them, and the flow's result."""

import base64
import json
import os
import re
import signal
import tomllib

import pytest

from tests.harness.receiver import receiver
from tests.harness.stack import flow, url_flow, with_shop_steps
from tests.harness.waiting import until
from tidegate.client import Client

SECRET, READER = "erp-secret-0123456789", "reader-token-0123456789"
SOON = 'retry = { for = "1h", delay = "100ms", max_delay = "200ms" }'
KEY = 'key = "json:id"'
MANY_CALLS = "[" + '{ python = "shop:many_calls" }, ' * 5 + '{ command = ["false"] }]'


def answer(request):
    reply = f'{{"id": 7, "price": 19.90, "echo": {json.dumps(request.headers["X-Key"])}}}'
    return 200, {"Content-Type": "application/json", "X-Order": "A1"}, reply.encode()


def order_steps(name, first=""):
    return f"""[{first}
  {{ name = "customer", http = {{ url = "${{erp}}/customers", body = "${{trigger.json.customer}}", headers.X-Key = "${{key}}" }} }},
  {{ name = "order", http = {{ url = "${{erp}}/orders/${{steps.customer.json.id}}", body.price = "${{steps.customer.json.price}}" }} }},
  {{ http = {{ method = "GET", url = "${{erp}}/stock" }} }},
  {{ name = "notice", python = "shop:fail_while", args.name = "{name}" }},
  {{ python = "shop:mark", args.echo = "${{steps.customer.json.echo}}", if = "${{trigger.json.express}}" }},
]"""  # noqa: E501


def toml(erp, first=""):
    result = (
        'result = { order = "${steps.order.headers.x-order}", price = "${steps.order.json.price}" }'
    )
    hangs = """[{ http.url = "${erp}/hung" }, { python = "shop:charge" },
        { python = "shop:hang_while", args.name = "${trigger.json.file}" }]"""
    return (
        f'[variables]\nerp.default = "{erp.url}"\nkey = {{ type = "secret", env = "ERP_KEY" }}\n'
        f'[readers.all]\ntoken = "{READER}"\n'
        + flow("orders", SOON, result, steps=order_steps("orders", first))
        + flow("parks", 'on_error = "park"', steps=order_steps("parks"))
        + flow("hangs", steps=hangs)
        + flow("shared", "concurrency = 10", webhook=KEY, steps=hangs)
        + flow(
            "commits",
            SOON,
            "auto_commit = true",
            steps="""[{ python = "shop:set_total" }, { python = "shop:not_json" },
                { python = "shop:charge_async" },
                { python = "shop:fail_while", args.name = "commits" }, { python = "shop:mark" }]""",
        )
        + flow("many", 'on_error = "park"', "auto_commit = true", steps=MANY_CALLS)
        + url_flow(
            "called", 'result = "${trigger.json.n}"', trigger='token = "t0ken-0123456789"'
        ).replace(", public = true", "")
    )


@pytest.fixture(scope="module")
def erp():
    with receiver(answer) as server:
        yield server


@pytest.fixture(scope="module")
def stack(module_project, erp):
    return with_shop_steps(module_project(toml(erp), {"ERP_KEY": SECRET})).up()


def sent(erp, trigger_id):
    return [r for r in erp.requests if r.headers["Idempotency-Key"].startswith(trigger_id)]


def dry_run(stack, text):
    return stack.admin("POST", "apply", params={"dryRun": True}, json=tomllib.loads(text))


def ways(attempt):
    return [(step["name"], step["way"]) for step in attempt["steps"]]


def test_a_retry_repeats_no_post_even_after_a_step_is_inserted(stack, erp):
    (stack.folder / "orders").touch()
    order = stack.send("orders", {"customer": {"name": "Ada"}, "express": True})
    until(lambda: len(stack.get(f"triggers/{order}")["attempts"]) >= 2)
    renamed = (
        toml(erp).replace('"order", http', '"sale", http').replace("steps.order", "steps.sale")
    )
    assert 'leave out the step "order"' in dry_run(stack, renamed).json()["detail"]
    stack.apply(toml(erp, '{ http.url = "${erp}/audit" },'))
    until(lambda: "/audit" in [request.path for request in sent(erp, order)])
    (stack.folder / "orders").unlink()
    done = stack.settled(order)

    posts = [r for r in sent(erp, order) if r.command == "POST"]
    assert [r.path for r in posts] == ["/customers", "/orders/7", "/audit"]
    assert len({r.headers["Idempotency-Key"] for r in posts}) == 3
    assert (posts[0].body, posts[0].headers["Content-Type"]) == (
        b'{"name":"Ada"}',
        "application/json",
    )
    assert posts[1].body == b'{"price":19.90}'
    gets = [r for r in sent(erp, order) if r.command == "GET"]
    assert len(gets) == len(done["attempts"])
    assert len({r.headers["Idempotency-Key"] for r in gets}) == 1
    assert ways(done["attempts"][1]) == [
        ("customer", "journal"),
        ("order", "journal"),
        ("http", "ran"),
        ("notice", "failed"),
    ]
    assert "Not repeating step 1 (customer): its result is in the journal" in stack.messages(order)
    # The secret that the ERP echoed comes back from the journal, which has never held it.
    assert stack.journal("mark", id=order)[0]["args"] == {"echo": SECRET}
    as_reader = stack.http.get(
        f"/api/triggers/{order}", headers={"Authorization": f"Bearer {READER}"}
    )
    assert '"result":{"order":"A1","price":19.90}' in as_reader.text
    assert as_reader.json()["attempts"] == []


def test_a_missing_path_fails_for_good_and_names_its_step(stack):
    failed = stack.settled(stack.send("parks", {"custommer": 1}))
    assert failed["lastError"] == (
        'step 1 (customer): ${trigger.json.customer} is missing: there is no "customer"'
        '; did you mean "custommer"?'
    )


@pytest.mark.parametrize(("flags", "posts"), [([], 0), (["--from-start"], 2)])
def test_a_replay_goes_on_from_the_journal_with_the_same_keys(stack, erp, flags, posts):
    (stack.folder / "parks").touch()
    order = stack.send("parks", {"customer": {}})
    assert stack.settled(order)["runs"][0]["parked"]
    (stack.folder / "parks").unlink()
    (replay,) = stack.post("triggers/replay", json={"ids": [order], "fromStart": bool(flags)})[
        "items"
    ][0]["triggerIds"]
    done = stack.settled(replay)
    assert ways(done["attempts"][0])[-2:] == [("notice", "ran"), ("shop:mark", "passed over")]
    assert [r.command for r in sent(erp, replay)] == ["POST", "POST", "GET"][: posts and 3]
    assert [r.command for r in sent(erp, order)] == ["POST", "POST", "GET", "GET"][
        : 3 + (not posts)
    ]


@pytest.mark.parametrize("hook", ["hangs", "shared"])
def test_the_journal_of_a_cycle_in_progress_outlasts_its_runner(stack, erp, hook):
    (stack.folder / hook).touch()
    order = stack.send(hook, {"file": hook})
    until(lambda: stack.journal("hanging", id=order))
    # By the time that a later trigger's result shows, the runner has stored all before it.
    for _ in range(2):
        stack.settled(stack.send("orders", {"customer": {}}))
    os.kill(stack.pid("serve runner"), signal.SIGKILL)
    until(lambda: len(stack.journal("hanging", id=order)) == 2)
    (stack.folder / hook).unlink()
    assert stack.settled(order)["status"] == "SUCCESS"
    assert len(sent(erp, order)) == 1
    assert [entry["amount"] for entry in stack.journal("paid", id=order)] == [1, 2]
    receipts = [entry["got"] for entry in stack.journal("receipts", id=order)]
    assert receipts == [[{"receipt": "r1"}, {"receipt": "r2"}]] * 2


def test_the_journal_outlasts_a_worker_that_dies_among_others(stack, erp):
    (stack.folder / "dies").touch()
    orders = [stack.send("shared", {"id": n, "file": "dies"}) for n in range(2)]
    until(lambda: all(stack.journal("hanging", id=order) for order in orders))
    os.kill(stack.journal("hanging", id=orders[0])[0]["pid"], signal.SIGKILL)
    (stack.folder / "dies").unlink()
    for order in orders:
        assert stack.settled(order)["status"] == "SUCCESS"
        assert (len(sent(erp, order)), len(stack.journal("paid", id=order))) == (1, 2)


def test_auto_commit_keeps_results_and_variables_and_says_what_it_cannot(stack):
    (stack.folder / "commits").touch()
    order = stack.send("commits", {})
    until(lambda: len(stack.journal("not_json", id=order)) >= 2)
    (stack.folder / "commits").unlink()
    assert stack.settled(order)["status"] == "SUCCESS"
    assert [len(stack.journal(what, id=order)) for what in ("set_total", "commit", "paid")] == [
        1
    ] * 3
    assert stack.journal("mark", id=order)[0]["variables"]["total"] == 42
    why = "A later attempt would run this step again: its result is not JSON: "
    why += "it is or holds a value of type set"
    assert why in stack.messages(order)


def test_a_journal_that_has_grown_and_shrunk_by_more_than_one_event_is_kept(stack):
    order = stack.send("many", {})
    assert stack.settled(order)["runs"][0]["parked"]
    (replay,) = stack.post("triggers/replay", json={"ids": [order]})["items"][0]["triggerIds"]
    assert [way for _, way in ways(stack.settled(replay)["attempts"][0])] == ["journal"] * 5 + [
        "failed"
    ]


def test_a_status_poll_has_the_result_only_with_the_token(stack):
    token = {"t": "t0ken-0123456789"}
    run = stack.called("called", json={"n": [1, 2]}, **token)
    stack.settled(run)
    assert stack.call("called", "GET", action="status", runId=run, **token).json()["result"] == [
        1,
        2,
    ]
    assert "result" not in stack.call("called", "GET", action="status", runId=run).json()


def test_no_secret_is_stored_and_no_event_on_the_feed_shows_a_journal(stack):
    (stack.folder / "parks").touch()
    order = stack.send("parks", {"customer": {}})
    stack.settled(order)
    stored = b"".join(path.read_bytes() for path in stack.data.rglob("*.blk"))
    journals = [
        base64.b64decode(entry)
        for entry in re.findall(rb'"customer":"([A-Za-z0-9+/=]{40,})"', stored)
    ]
    assert journals and all(b'"echo": ""' in entry for entry in journals)
    with Client(stack.url, READER) as reader:
        for _, event in reader.events(after="0"):
            assert not {"journals", "past", "results"} & {
                *event["data"],
                *event["data"].get("trigger", ()),
            }
            if event["type"] == "TriggerParked" and event["data"]["outcome"]["id"] == order:
                break
