"""Order, commit and rollback, failure and resumption, limits and cancelling."""

import nats
import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import alive, flow
from tests.harness.waiting import until
from tidegate.store.log import Log

STEPS = """
from scripted import note

def first(ctx):
    ctx.on_commit(lambda: note(ctx, "commit first"))
    ctx.on_rollback(lambda: note(ctx, "rollback first"))
    return {"from": "first"}

def bad_commit(ctx):
    ctx.on_rollback(lambda: 1 / 0)
    ctx.on_commit(lambda: int("not a number"))
"""
TWO = '[{ python = "more:first" }, { python = "scripted:step" }]'
PLAIN = ("backlog", "resumes", "talks", "floods", "dies", "exits", "cancelled", "paused", "hangs")
TOML = "".join(
    [
        *map(flow, PLAIN),
        flow("future"),
        flow("two", steps=TWO),
        flow("auto", "auto_commit = true", steps=TWO),
        flow("commit", steps='[{ python = "more:first" }, { python = "more:bad_commit" }]'),
        flow("fixed", steps='[{ python = "fixable:step" }]'),
        flow("limited", 'max_runtime = "4s"'),
        flow("long_backlog", 'max_runtime = "2s"'),
        flow(
            "async", steps='[{ python = "scripted:async_step" }, { python = "scripted:describe" }]'
        ),
    ]
)


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project(TOML)
    (stack.folder / "more.py").write_text(STEPS)
    (stack.folder / "fixable.py").write_text("def step(ctx):\n    1 / 0\n")
    return stack.up()


def story(stack, trigger):
    stack.settled(trigger)
    return [entry["what"] for entry in stack.journal(id=trigger)]


def test_a_backlog_runs_in_order_in_runs_of_at_most_100(stack):
    stack.cli("deactivate", "backlog")
    ids = [stack.send("backlog") for _ in range(230)]
    assert stack.get("flows/backlog")["waiting"] == stack.get("webhooks/backlog")["waiting"] == 230
    assert not stack.journal(flow="backlog")
    stack.cli("activate", "backlog")
    stack.settled(ids[-1])
    assert [start["id"] for start in stack.journal("start", flow="backlog")] == ids
    assert [run["cycles"] for run in stack.get("runs", flow="backlog")["items"]] == [30, 100, 100]


def test_a_failed_cycle_goes_back_to_the_head_and_the_flow_resumes_there(stack):
    (stack.folder / "broken").touch()
    stack.post("flows/resumes/deactivate")
    before, failing, after = (
        stack.send("resumes", script) for script in ({}, {"do": "fail", "while": "broken"}, {})
    )
    stack.post("flows/resumes/activate")

    trigger = stack.settled(failing)
    assert trigger["status"] == "QUEUED"
    assert trigger["lastError"] == "step 1 (scripted:step): RuntimeError: scripted failure"
    assert any("Traceback" in message for message in stack.messages(failing))
    assert stack.get(f"triggers/{before}")["status"] == "SUCCESS"
    assert "activated" in stack.settled(after)["waitingFor"]
    status = stack.get("flows/resumes")
    assert (status["active"], status["waiting"]) == (False, 2)
    assert "scripted failure" in status["reason"]
    run = stack.get(f"runs/{trigger['runs'][0]['runId']}")
    assert (run["status"], run["cycles"]) == ("ERROR", 2)
    until(
        lambda: [
            event
            for event in stored_events(stack.nats, "TIDEGATE_DEFINITIONS", "FlowDeactivated")
            if event["data"].get("triggerId") == failing
        ]
    )

    (stack.folder / "broken").unlink()
    stack.cli("activate", "resumes")
    assert stack.settled(after)["status"] == "SUCCESS"
    starts = [(start["id"], start["attempt"]) for start in stack.journal("start", flow="resumes")]
    assert starts == [(before, 1), (failing, 1), (failing, 2), (after, 1)]
    assert stack.get(f"triggers/{failing}")["lastError"] is None


@pytest.mark.parametrize("command", [("activate", "fixed"), ("apply",)])
def test_changed_code_is_loaded_without_a_restart(stack, command):
    first = stack.send("fixed")
    stack.settled(first)
    (stack.folder / "fixable.py").write_text(f"def step(ctx):\n    print({command[0]!r})\n")
    stack.cli(*command)
    assert command[0] in stack.messages(stack.send("fixed"))
    assert stack.settled(first)["status"] == "SUCCESS"


def test_commit_runs_in_order_and_rollback_in_reverse(stack):
    assert story(stack, stack.send("two")) == ["start", "end", "commit first", "commit"]
    assert story(stack, stack.send("two", {"do": "fail"})) == [
        "start",
        "rollback",
        "rollback first",
    ]


def test_auto_commit_commits_each_step_as_it_ends(stack):
    assert story(stack, stack.send("auto", {"do": "fail"})) == ["commit first", "start", "rollback"]


def test_a_failing_commit_fails_the_cycle_and_a_failing_rollback_stops_no_other(stack):
    trigger = stack.send("commit")
    assert story(stack, trigger) == ["commit first", "rollback first"]
    assert "ValueError" in stack.settled(trigger)["lastError"]


def test_async_steps_and_callbacks_are_awaited_and_results_passed_on(stack):
    trigger = stack.send("async", {})
    seen = stack.seen(trigger)
    assert seen["results"] == ["from async"]
    assert seen["cwd"] == str(stack.folder)
    assert seen["props"]["prop_actualruntime"] == seen["props"]["prop_actual_runtime"]
    assert seen["props"]["prop_lastruntime"] is None
    assert story(stack, trigger) == ["start", "seen", "commit"]


def test_cancelling_an_async_step_rolls_it_back(stack):
    trigger = stack.send("async", {"sleep": 100})
    until(lambda: stack.journal("start", id=trigger))
    stack.post(f"runs/{stack.running(trigger)}/cancel")
    assert story(stack, trigger) == ["start", "rollback"]


def test_all_that_a_step_writes_reaches_the_log_in_order(stack):
    trigger = stack.send("talks", {"do": "talk"})
    lines = [(line["level"], line["message"]) for line in stack.settled(trigger)["log"]]
    assert lines[2:-1] == [
        ("INFO", "by print"),
        ("WARNING", "by logging"),
        ("INFO", "by a child"),
        ("INFO", "by ctx.log"),
        ("INFO", "without a newline"),
    ]


def test_a_warning_is_the_status_of_the_cycle_and_its_run(stack):
    trigger = stack.settled(stack.send("talks", {"do": "warn"}))
    assert trigger["status"] == "WARNING"
    assert stack.get(f"runs/{trigger['runs'][0]['runId']}")["status"] == "WARNING"


@pytest.mark.parametrize(
    ("text", "times", "mark"),
    [("x", 50_000, "left out"), ("\0" * 3_000_000, 1, "[cut]"), ("\0" * 16_000, 200, "left out")],
    ids=["many lines", "one long line", "many long lines"],
)
def test_a_flood_of_output_is_cut_and_fails_nothing(stack, text, times, mark):
    trigger = stack.send("floods", {"do": "print", "text": text, "times": times})
    assert mark in stack.messages(trigger)[-2]
    assert stack.settled(trigger)["status"] == "SUCCESS"


def test_text_that_cannot_be_encoded_breaks_neither_log_nor_terminal(stack):
    body = rb'{"do": "fail", "text": "x\ud83d\u0000\u001b[31m[bold]"}'
    trigger = stack.send("floods", content=body)
    assert stack.settled(trigger)["lastError"].endswith("x\\ud83d\0\x1b[31m[bold]")
    for command in (("status", trigger), ("runs",), ("flows",)):
        assert r"\x1b[31m[bold]" in stack.cli(*command)


def test_a_step_that_kills_its_process_is_the_flows_error(stack):
    stack.post("flows/dies/deactivate")
    before, dying = stack.send("dies"), stack.send("dies", {"do": "die"})
    stack.post("flows/dies/activate")
    assert "killed by signal 9" in stack.settled(dying)["lastError"]
    assert "last words" in stack.messages(dying)
    assert stack.settled(before)["status"] == "SUCCESS"
    assert not stack.get("flows/dies")["active"]


def test_sys_exit_is_a_failure(stack):
    assert "SystemExit: 3" in stack.settled(stack.send("exits", {"do": "exit"}))["lastError"]


def test_a_run_past_max_runtime_is_killed_with_its_children(stack):
    trigger = stack.settled(stack.send("limited", {"do": "hang_with_children"}))
    assert "max_runtime" in trigger["lastError"]
    assert stack.get(f"runs/{trigger['runs'][0]['runId']}")["status"] == "ERROR"
    until(lambda: not any(map(alive, stack.journal("children", flow="limited")[0]["pids"])))


def test_healthy_cycles_do_not_add_up_to_max_runtime(stack):
    stack.post("flows/long_backlog/deactivate")
    ids = [stack.send("long_backlog", {"sleep": 0.25}) for _ in range(10)]
    stack.post("flows/long_backlog/activate")
    assert stack.settled(ids[-1])["status"] == "SUCCESS"


def test_cancel_ends_the_cycle_in_progress_and_the_flow_goes_on(stack):
    stack.post("flows/cancelled/deactivate")
    ids = [stack.send("cancelled", script) for script in ({}, {"do": "hang"}, {})]
    stack.post("flows/cancelled/activate")
    run = stack.running(ids[1])
    until(lambda: stack.journal("start", id=ids[1]))
    assert stack.get(f"triggers/{ids[2]}")["waitingFor"] == "1 earlier trigger"
    assert "CANCELLED" in stack.cli("cancel", run)
    assert [stack.settled(i)["status"] for i in ids] == ["SUCCESS", "CANCELLED", "SUCCESS"]
    assert story(stack, ids[1]) == ["start", "rollback"]
    assert stack.admin("POST", f"runs/{run}/cancel").status_code == 409


def test_a_cancel_for_another_cycle_cancels_nothing_and_says_so(stack):
    stack.post("flows/cancelled/deactivate")
    done, hanging, later = (stack.send("cancelled", s) for s in ({}, {"do": "hang"}, {}))
    stack.post("flows/cancelled/activate")
    run = stack.running(hanging)
    for trigger, why in ((done, "already ended SUCCESS"), (later, "not at that trigger")):
        refused = stack.admin("POST", f"runs/{run}/cancel", params={"triggerId": trigger})
        assert (refused.status_code, why in refused.json()["detail"]) == (409, True)
    assert stack.post(f"runs/{run}/cancel?triggerId={hanging}")["status"] == "CANCELLED"
    assert stack.settled(later)["status"] == "SUCCESS"


def test_deactivating_lets_the_cycle_in_progress_end_and_starts_no_other(stack):
    (stack.folder / "pause").touch()
    stack.post("flows/paused/deactivate")
    first, second = stack.send("paused", {"do": "hang", "while": "pause"}), stack.send("paused")
    stack.post("flows/paused/activate")
    until(lambda: stack.journal("start", id=first))
    stack.cli("deactivate", "paused")
    # To run a later trigger, the runner must have heard of the deactivation.
    stack.settled(stack.send("talks"))
    (stack.folder / "pause").unlink()
    assert stack.settled(first)["status"] == "SUCCESS"
    assert stack.settled(second)["status"] == "QUEUED"


def test_a_hanging_flow_holds_up_no_other(stack):
    hanging = stack.send("hangs", {"do": "hang"})
    stack.running(hanging)
    assert stack.settled(stack.send("talks"))["status"] == "SUCCESS"
    assert stack.get(f"triggers/{hanging}", wait=0.2)["status"] == "RUNNING"
    stack.cli("cancel", hanging)


async def test_types_from_a_later_release_are_passed_over_in_a_queue_and_in_a_lane(stack):
    first = stack.send("future")
    stack.settled(first)
    unknown = b'{"type":"FromTheFuture","time":"2030-01-01T00:00:00Z","data":{}}'
    stack.post("flows/future/deactivate")
    async with await nats.connect(stack.nats) as client:
        await (log := Log("test")).attach(client)
        (lane,) = await log.counts("TIDEGATE_RUNS", "tidegate.runs.future.>")
        queue = next(iter((await log.last("TIDEGATE_RUNS", lane)).decode().state.places))
        ids = [first]
        for _ in range(2):
            await log.store(lane, unknown), await log.store(queue, unknown)
            ids.append(stack.send("future"))
    stack.post("flows/future/activate")
    assert stack.settled(ids[-1])["status"] == "SUCCESS"
    assert [start["id"] for start in stack.journal("start", flow="future")] == ids
    assert "Traceback" not in stack.output()
