"""What operators see of held keys, and how they retry and discard them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest

from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until
from tidegate.client import ApiError, Client
from tidegate.model import keys

KEY, OTHER_KEY = 'key = "json:key"', 'key = "json:do"'
READER = "reader-token-0123456789"
LATER = 'retry = { for = "1d", delay = "1h", max_delay = "1h" }'
FAILS = '[{ python = "failing:step" }]'
PLAIN = ("one", "off", "values", "counted", "seen", "rekeyed", "shared")
PROJECT = (
    f'[readers.all]\ntoken = "{READER}"\n'
    + "".join(flow(name, webhook=KEY) for name in PLAIN)
    + '[flows.shared_too]\nwebhook = "shared"\nsteps = [{ python = "scripted:step" }]\n'
    + flow("busy", "concurrency = 20", webhook=KEY)
    + flow("waits", LATER, webhook=KEY)
    + flow("parks", 'on_error = "park"', webhook=KEY)
    + flow("keyless", 'on_error = "hold"')
    + flow("crowded", LATER, "concurrency = 640", webhook=f"{KEY}\nlanes = 64", steps=FAILS)
    + flow("broken", "concurrency = 200", webhook=f"{KEY}\nlanes = 2", steps=FAILS)
    + flow("raw", webhook='key = "body"')
)


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project(PROJECT)
    (stack.folder / "failing.py").write_text("async def step(ctx):\n    raise RuntimeError\n")
    return stack.up()


@pytest.fixture(scope="module")
def client(stack):
    with Client(stack.url, ADMIN_TOKEN) as opened:
        yield opened


def hold(stack, hook, key, **more):
    """The trigger fails for as long as the file with the webhook's name exists."""
    (stack.folder / hook).touch()
    trigger_id = stack.send(hook, {"key": key, "do": "fail", "while": hook, **more})
    assert all(run["held"] for run in stack.settled(trigger_id)["runs"])
    return trigger_id


def refusal(client, trigger_id, flow=None):
    with pytest.raises(ApiError) as caught:
        client.retry(trigger_id, flow)
    return f"{caught.value.status} {caught.value}"


@pytest.mark.parametrize("name", ["one", "keyless"])
def test_a_retry_tries_the_held_trigger_and_then_those_behind_it_go_on(stack, client, name):
    first, began = hold(stack, name, "ada"), time.monotonic()
    later = stack.send(name, {"key": "ada"})
    assert f"trigger {first}, which holds" in stack.cli("status", later, "--wait", 60)
    assert time.monotonic() - began < 25
    assert f"behind trigger {first}; retry or discard that" in refusal(client, later)
    assert [(key.trigger_id, key.behind) for key in client.held(name)] == [(first, 1)]

    client.retry(first)
    (run,) = client.trigger(first, wait=30).runs
    assert (run.held, run.attempts) == (True, 2)
    (stack.folder / name).unlink()
    assert first in stack.cli("retry", first)
    assert stack.settled(later)["status"] == stack.settled(first)["status"] == "SUCCESS"
    assert "has ended SUCCESS; to run it again, replay it" in stack.cli("retry", first, ok=False)
    assert stack.cli("held", name) == "No held keys.\n"


def test_a_retry_ends_the_wait_for_the_next_attempt(stack, client):
    trigger_id = stack.send("waits", {"do": "flaky", "times": 1})
    until(lambda: client.trigger(trigger_id).runs[0].retry_at)
    assert 'tidegate_retrying_keys{flow="waits"} 1.0' in metrics(stack)
    client.retry(trigger_id)
    assert stack.settled(trigger_id)["status"] == "SUCCESS"


def test_requests_at_once_cause_one_attempt_while_other_keys_keep_a_run_open(stack, client):
    # Each attempt lasts long enough for all the requests to come during it.
    trigger_id = hold(stack, "busy", "ada", sleep=3)

    def others():
        for n in range(60):
            stack.send("busy", {"key": n, "sleep": 0.1})

    with ThreadPoolExecutor(5) as pool:
        sending = pool.submit(others)
        until(lambda: len(stack.journal("start", flow="busy")) > 5)
        replies = pool.map(stack.admin, ["POST"] * 4, [f"triggers/{trigger_id}/retry"] * 4)
        assert {reply.status_code for reply in replies} in ({200}, {200, 409})
        sending.result()
    until(lambda: client.flow("busy").counts["SUCCESS"] == 60)
    assert client.trigger(trigger_id, wait=30).runs[0].attempts == 2


def test_each_refusal_says_what_to_do(stack, client):
    assert refusal(client, "unknown") == "404 there is no such trigger"
    parked = stack.settled(stack.send("parks", {"do": "fail"}))["id"]
    assert refusal(client, parked) == '409 in flow "parks" it is parked; replay it'
    assert refusal(client, parked, "one") == '409 the trigger is not for flow "one"'

    (stack.folder / "hang").touch()
    stack.running(running := stack.send("parks", {"do": "hang", "while": "hang"}))
    assert "it is running" in refusal(client, running)
    assert "waits for no retry" in refusal(client, stack.send("parks", {"key": "other"}))
    assert 'tidegate_cycles_in_progress{flow="parks"} 1.0' in metrics(stack)
    (stack.folder / "hang").unlink()

    held = hold(stack, "off", "ada")
    client.deactivate("off")
    assert 'flow "off" is inactive; activate it' in refusal(client, held)


def test_a_shared_trigger_is_retried_in_one_flow_or_in_all(stack, client):
    trigger_id = hold(stack, "shared", "ada")
    for named, attempts in (("shared_too", [1, 2]), (None, [2, 3])):
        client.retry(trigger_id, named)
        runs = sorted(client.trigger(trigger_id, wait=30).runs, key=lambda run: run.flow)
        assert [run.attempts for run in runs] == attempts


def test_held_keys_are_listed_by_value_in_pages(stack, client):
    ids = [hold(stack, "values", key) for key in ("Zoë\x1b[31m", 10**20, None, "k" * 5000)]
    ids.append(hold(stack, "values", "large", padding="x" * 300_000, text="too large"))
    held = list(client.held("values"))
    assert [key.key for key in held] == ["Zoë\x1b[31m", str(10**20), None, "k" * 1000, "large"]
    assert (held[-1].attempts, "too large" in held[-1].last_error) == (1, True)
    first = stack.get("flows/values/held", limit=3)
    rest = stack.get("flows/values/held", limit=3, cursor=first["next"])
    assert ([key["triggerId"] for key in first["items"] + rest["items"]], rest["next"]) == (
        ids,
        None,
    )
    assert "Zoë\\x1b[31m" in stack.cli("held", "values")
    assert "tidegate held values" in stack.cli("flows")
    assert stack.admin("GET", "flows/unknown/held").status_code == 404

    stack.settled(stack.send("raw", content=b"caf\xe9"))
    assert [key.key for key in client.held("raw")] == ["caf?"]


def test_a_key_is_not_named_by_a_selector_that_did_not_make_it(stack, client):
    done = stack.settled(stack.send("rekeyed", {"key": "ada", "do": "fail", "while": "rekeyed"}))
    stack.apply(PROJECT.replace(flow("rekeyed", webhook=KEY), flow("rekeyed", webhook=OTHER_KEY)))
    (stack.folder / "rekeyed").touch()
    stack.settled(client.replay(ids=[done["id"]]).items[0].trigger_ids[0])
    assert [key.key for key in client.held("rekeyed")] == [None]


def test_what_waits_behind_a_key_is_counted_and_a_discard_frees_it(stack, client):
    def behind():
        return {key.key: key.behind for key in client.held("counted")}

    first, _ = hold(stack, "counted", "ada"), hold(stack, "counted", "bob")
    later = [stack.send("counted", {"key": "ada"}) for _ in range(3)]
    assert stack.settled(stack.send("counted", {"key": "eve"}))["status"] == "SUCCESS"
    assert behind() == {"ada": 3, "bob": 0}
    client.discard(ids=[later.pop(1)])
    assert behind() == {"ada": 2, "bob": 0}

    assert 'tidegate_held_keys{flow="counted"} 2.0' in metrics(stack)
    (oldest,) = (x for x in metrics(stack) if 'oldest_waiting_seconds{flow="counted"}' in x)
    assert float(oldest.split()[1]) == 0
    (finding,) = (f for f in client.doctor() if "counted" in f.what)
    assert (finding.level, finding.what) == ("warning", "flow counted has held keys: 2")
    assert "tidegate held counted" in finding.advice

    stack.cli("discard", first)
    assert [stack.settled(one)["status"] for one in (first, *later)] == [
        "SKIPPED",
        *["SUCCESS"] * 2,
    ]
    client.deactivate("counted")
    stack.send("counted", {"key": "bob"})
    assert behind() == {"bob": 1}


def test_a_lane_that_takes_no_new_key_is_a_problem(stack):
    most = keys.share(keys.MAX_RETRYING, 64, 0)
    in_lane = (n for n in count() if keys.hashed(str(n))[0] % 64 == 0)
    for key in islice(in_lane, most):
        stack.send("crowded", {"key": key})
    until(lambda: f"problem: flow crowded takes no new key while {most} keys" in stack.findings())
    late = stack.send("crowded", {"key": next(in_lane)})
    assert "fewer than 10,000" in stack.get(f"triggers/{late}")["waitingFor"]


def test_a_flow_that_too_many_held_keys_deactivate_is_a_problem(stack, client):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: stack.send("broken", {"key": n}), range(keys.MAX_HELD)))
    until(lambda: not client.flow("broken").active, 60)
    assert "problem: flow broken is inactive" in stack.findings()
    assert {key.key for key in client.held("broken")} == set(map(str, range(keys.MAX_HELD)))


def metrics(stack):
    headers = {"Authorization": f"Bearer {READER}"}
    return stack.http.get("/metrics", headers=headers).text.splitlines()


def test_a_reader_gets_no_error_and_nothing_of_a_key(stack, client):
    first = hold(stack, "seen", "private-key", text="private-error")
    later = stack.settled(stack.send("seen", {"key": "private-key"}))["id"]
    client.retry(first)
    stack.settled(first)
    last = stack.send("seen", {"key": "other"})
    stack.settled(last)
    with Client(stack.url, READER) as reader:
        assert refusal(reader, first).startswith("403")
        with pytest.raises(ApiError, match="reader's token"):
            list(reader.held("seen"))
        assert reader.flow("seen").held == 1
        seen = repr([reader.flow("seen"), reader.trigger(first), reader.trigger(later)])
        for _, event in reader.events(flow="seen", after="0"):
            seen += (text := json.dumps(event))
            if event["type"] == "RunFinished" and last in text:
                break
    assert "RetryRequested" in seen
    short, tail = keys.hashed("private-key")
    assert [word for word in ("private-", str(short), f"{short:08x}", tail) if word in seen] == []
