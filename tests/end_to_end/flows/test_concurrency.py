"""Many cycles of one flow in one worker, in order by key."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
from itertools import pairwise

import pytest

from tests.harness.stack import alive, flow
from tests.harness.waiting import until

KEY = 'key = "json:key"'
STEPS = """
import asyncio, logging, os, subprocess, threading, time
from concurrent.futures import ThreadPoolExecutor
from scripted import note

def thread(ctx):
    def where():
        note(ctx, "thread", thread=threading.get_ident())
    where(), ctx.on_commit(where), time.sleep(0.2)

async def pause(ctx):
    await asyncio.sleep(0.1)

def talks(ctx):
    print("print", ctx.trigger.id, end="")
    time.sleep(0.1)
    print()
    logging.warning("logging %s", ctx.trigger.id)
    os.write(1, b"from nowhere\\n")

async def talks_async(ctx):
    await asyncio.gather(asyncio.to_thread(print, "thread", ctx.trigger.id), asyncio.sleep(0.05))
    ctx.log(f"log {ctx.trigger.id}")

async def blocks(ctx):
    time.sleep(ctx.trigger.json()["sleep"])

async def child_blocks(ctx):
    note(ctx, "start")
    await asyncio.gather(blocks(ctx))

POOL = ThreadPoolExecutor(2)

async def hands_off(ctx):
    def work():
        time.sleep(1), note(ctx, "work ended")
    ctx.on_rollback(lambda: note(ctx, "rollback"))
    note(ctx, "start")
    match ctx.trigger.json()["to"]:
        case "asyncio": await asyncio.to_thread(work)
        case "a pool": await asyncio.get_running_loop().run_in_executor(POOL, work)
        case "a thread": threading.Thread(target=work).start()
        case "a task": await asyncio.shield(asyncio.to_thread(work))
        case "a process":
            note(ctx, "process", pid=(await asyncio.create_subprocess_exec("sleep", "50")).pid)
    await asyncio.sleep(100)

async def blocks_on_a_file(ctx):
    note(ctx, "start")
    while os.path.exists("block"):
        time.sleep(0.01)
"""


def python(*names):
    return "[" + ", ".join(f'{{ python = "more:{name}" }}' for name in names) + "]"


ECHO = '{ command = ["sh", "-c", "sleep 0.1; echo command $TIDEGATE_TRIGGER_ID"] }'
SLEEPS = '[{ command = ["sh", "-c", "sleep 50 & echo $! > $TIDEGATE_TRIGGER_ID; wait"] }]'
MANY = "concurrency = 50"
TOML = "".join(
    [
        flow("ordered", MANY, webhook=f"{KEY}\nlanes = 2"),
        flow("holds", MANY, 'on_failure = "alarm"', webhook=KEY),
        flow("retries", MANY, 'retry = { delay = "1h" }', webhook=KEY),
        flow("threads", MANY, steps=python("thread", "pause", "thread")),
        flow("talks", MANY, steps=python("talks", "talks_async")[:-1] + f", {ECHO}]"),
        flow("cancels", MANY, webhook=KEY),
        flow("async", MANY, steps='[{ python = "scripted:async_step" }]'),
        flow("hands_off", MANY, steps=python("hands_off")),
        flow("commands", MANY, steps=SLEEPS),
        flow("stubborn", MANY, 'max_runtime = "8s"', webhook=KEY),
        flow("blocks", MANY, 'max_runtime = "7s"', steps=python("blocks")),
        flow("child_blocks", MANY, 'max_runtime = "3s"', steps=python("child_blocks"), webhook=KEY),
        flow("unread", MANY, steps=python("blocks_on_a_file"), webhook=KEY),
        flow("stays", MANY, webhook=KEY),
        flow("dies", MANY, webhook=KEY),
        flow("killed", MANY, webhook=KEY),
        flow("replies", MANY, webhook=f'{KEY}\nreply = "flow"'),
        flow("choosy", MANY, 'throttle = "4/s"', 'when = { "json:n" = 1 }', webhook=KEY),
        flow("parent", MANY, steps='[{ flow = "child", wait = true }]'),
        flow("leaves", MANY, webhook=KEY),
        '[flows.child]\nsteps = [{ python = "scripted:step" }]\n',
        '[flows.alarm]\nsteps = [{ python = "scripted:describe" }]\n',
    ]
)


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project(TOML)
    (stack.folder / "more.py").write_text(STEPS)
    return stack.up()


def together(stack, name, scripts):
    stack.post(f"flows/{name}/deactivate")
    sent = [stack.send(name, script) for script in scripts]
    stack.post(f"flows/{name}/activate")
    return sent


def statuses(stack, sent):
    return [stack.settled(one)["status"] for one in sent]


def story(stack, trigger):
    return [entry["what"] for entry in stack.journal(id=trigger)]


def test_keys_run_side_by_side_in_one_process_and_each_in_its_order(stack):
    sent = together(stack, "ordered", ({"key": n % 20, "sleep": 0.2} for n in range(100)))
    assert set(statuses(stack, sent)) == {"SUCCESS"}
    noted = stack.journal(flow="ordered")
    for key in range(20):
        own = [(e["id"], e["what"]) for e in noted if e["id"] in sent[key::20]]
        assert own == [(one, what) for one in sent[key::20] for what in ("start", "end", "commit")]
    level = most = 0
    for entry in noted:
        level += {"start": 1, "commit": -1}.get(entry["what"], 0)
        most = max(most, level)
    assert most >= 10
    assert len({entry["pid"] for entry in stack.journal("start", flow="ordered")}) == 1


def test_a_held_key_is_named_by_its_later_triggers_and_a_discard_frees_it(stack):
    scripts = [{"key": "a", "do": "fail"}, {"key": "a"}, {"key": "b"}, {"key": "a"}]
    bad, behind, other, dropped = (stack.send("holds", script) for script in scripts)
    assert statuses(stack, [other, bad, behind]) == ["SUCCESS", "QUEUED", "QUEUED"]
    assert "scripted failure" in stack.settled(bad)["lastError"]
    assert bad in stack.settled(behind)["waitingFor"]
    (alarm,) = until(lambda: stack.journal(flow="alarm"))
    assert (alarm["json"]["triggerId"], alarm["json"]["deactivated"]) == (bad, False)
    assert stack.settled(stack.send("holds", {"key": "c"}))["status"] == "SUCCESS"
    stack.post("triggers/discard", json={"ids": [dropped]})

    def shown():
        status, listed = stack.get("flows/holds"), stack.get("triggers", status="QUEUED")["items"]
        waiting = (status["waiting"], stack.get("webhooks/holds")["waiting"])
        return status["active"], status["held"], waiting, [one["id"] for one in listed]

    assert shown() == (True, 1, (2, 2), [behind, bad])
    stack.post("triggers/discard", json={"ids": [bad]})
    assert statuses(stack, [bad, behind, dropped]) == ["SKIPPED", "SUCCESS", "SKIPPED"]
    assert shown() == (True, 0, (0, 0), [])


def test_a_retrys_wait_holds_only_its_key_across_a_crash_and_a_rebuild(stack):
    flaky = stack.send("retries", {"key": "a", "do": "flaky", "times": 1})
    behind, other = stack.send("retries", {"key": "a"}), stack.send("retries", {"key": "b"})
    assert stack.settled(other)["status"] == "SUCCESS"
    until(lambda: stack.get("flows/retries")["retrying"] == 1)
    os.kill(stack.pid("serve runner"), signal.SIGKILL)
    for file in (stack.data / "projection").iterdir():
        file.unlink()
    assert stack.settled(stack.send("retries", {"key": "b"}))["status"] == "SUCCESS"
    assert flaky in stack.get(f"triggers/{behind}")["waitingFor"]
    stack.post("flows/retries/activate")
    assert statuses(stack, [flaky, behind]) == ["SUCCESS"] * 2
    assert len(stack.journal("start", id=other)) == 1


def test_all_sync_steps_and_callbacks_of_a_cycle_share_a_thread(stack):
    sent = together(stack, "threads", [{}] * 10)
    assert set(statuses(stack, sent)) == {"SUCCESS"}
    threads = [[entry["thread"] for entry in stack.journal(id=one)] for one in sent]
    assert [(len(used), len(set(used))) for used in threads] == [(4, 1)] * 10
    assert len({used[0] for used in threads}) > 1


def test_output_reaches_its_own_cycle_or_else_the_process_log(stack):
    for one in together(stack, "talks", [{}] * 20):
        said = [f"{way} {one}" for way in ("print", "logging", "thread", "log", "command")]
        assert stack.messages(one)[2:-1] == said
    until(lambda: stack.output().count("from nowhere") == 20)


@pytest.mark.parametrize(
    ("name", "hangs"),
    [("cancels", {"do": "hang"}), ("async", {"sleep": 100})],
    ids=["sync", "async"],
)
def test_a_cancel_rolls_back_one_cycle_and_leaves_the_others(stack, name, hangs):
    doomed, other = together(stack, name, [{"key": 1, **hangs}, {"key": 2, "sleep": 2}])
    until(lambda: stack.journal("start", id=doomed))
    stack.post(f"runs/{stack.running(doomed)}/cancel?triggerId={doomed}")
    assert statuses(stack, [doomed, other]) == ["CANCELLED", "SUCCESS"]
    assert story(stack, doomed) == ["start", "rollback"]
    assert story(stack, other).count("start") == 1


@pytest.mark.parametrize("to", ["asyncio", "a pool", "a thread", "a task"])
def test_an_interrupted_cycle_waits_for_the_work_that_it_has_handed_on(stack, to):
    trigger = stack.send("hands_off", {"to": to})
    until(lambda: stack.journal("start", id=trigger))
    stack.post(f"runs/{stack.running(trigger)}/cancel")
    assert story(stack, trigger) == ["start", "work ended", "rollback"]


def test_an_interrupted_cycles_process_is_killed_while_others_go_on(stack):
    sent = together(stack, "hands_off", [{"to": "a process"}] * 2)
    pids = [until(lambda one=one: stack.journal("process", id=one))[0]["pid"] for one in sent]
    assert "goes on with its other cycles" in stack.cli("cancel", sent[0])
    assert list(map(alive, pids)) == [False, True]
    stack.cli("cancel", sent[1])


def test_a_cancel_kills_one_command_with_its_children(stack):
    sent = together(stack, "commands", [{}, {}])
    files = [stack.folder / one for one in sent]
    pids = [int(until(lambda f=file: f.exists() and f.read_text())) for file in files]
    stack.cli("cancel", sent[0])
    until(lambda: not alive(pids[0]))
    assert alive(pids[1])
    stack.cli("cancel", sent[1])


def test_a_cycle_that_will_not_stop_keeps_its_key_until_its_worker_is_killed(stack):
    stuck, behind = together(stack, "stubborn", [{"key": 1, "sleep": 100}, {"key": 1}])
    (start,) = until(lambda: stack.journal("start", id=stuck))
    stack.post(f"runs/{stack.running(stuck)}/cancel?triggerId={stuck}")
    assert statuses(stack, [stuck, behind]) == ["CANCELLED", "SUCCESS"]
    assert not alive(start["pid"])
    assert stack.journal("start", id=behind)[0]["pid"] != start["pid"]


def test_max_runtime_fails_one_cycle_and_the_others_in_its_worker_may_end(stack):
    stuck = stack.send("stubborn", {"key": 2, "sleep": 100})
    until(lambda: stack.journal("start", id=stuck))
    others = [stack.send("stubborn", {"key": 3, "sleep": 5}) for _ in range(2)]
    assert "max_runtime" in stack.settled(stuck)["lastError"]
    assert statuses(stack, others) == ["SUCCESS"] * 2
    assert [story(stack, one).count("start") for one in others] == [1, 1]


def test_a_step_that_blocks_the_loop_is_named_and_costs_the_others_no_run_time(stack):
    sent = together(stack, "blocks", [{"sleep": 4}] * 3)
    assert statuses(stack, sent) == ["SUCCESS"] * 3
    named = "Step 1 (more:blocks) blocks the event loop at more.py, line 26"
    assert any(named in message for message in stack.messages(sent[0]))


def test_many_short_blocks_are_named_too(stack):
    sent = together(stack, "blocks", [{"sleep": 0.3}] * 10)
    assert any("blocks the event loop" in line for one in sent for line in stack.messages(one))


def test_a_task_of_a_step_that_blocks_the_loop_runs_out_of_time(stack):
    trigger = stack.send("child_blocks", {"sleep": 100})
    assert "max_runtime" in stack.settled(trigger)["lastError"]
    assert any("blocks the event loop" in message for message in stack.messages(trigger))
    stack.post("triggers/discard", json={"ids": [trigger]})


def test_a_confirmed_discard_holds_though_the_worker_has_much_to_read(stack):
    (stack.folder / "block").touch()
    first, second = together(stack, "unread", [{"key": 1}] * 2)
    until(lambda: stack.journal("start", id=first))
    others = [stack.send("unread", {"key": key, "pad": "x" * 60_000}) for key in range(2, 22)]
    assert stack.post("triggers/discard", json={"ids": [second]})["count"] == 1
    (stack.folder / "block").unlink()
    assert set(statuses(stack, [first, *others])) == {"SUCCESS"}
    assert (story(stack, second), statuses(stack, [second])) == ([], ["SKIPPED"])


def test_only_the_cycle_that_also_kills_a_worker_alone_uses_an_attempt(stack):
    (stack.folder / "first_worker").touch()
    scripts = [{"key": n, "do": "hang", "while": "first_worker"} for n in range(8)]
    scripts[3] = {"key": 3, "sleep": 0.1, "do": "die"}
    sent = together(stack, "dies", scripts)
    worker = until(lambda: stack.journal("start", id=sent[3]))[0]["pid"]
    until(lambda: not alive(worker))
    (stack.folder / "first_worker").unlink()
    ended = [stack.settled(one) for one in sent]
    assert "killed by signal 9" in ended.pop(3)["lastError"]
    assert {(one["status"], one["runs"][0]["attempts"]) for one in ended} == {("SUCCESS", 1)}
    assert {start["attempt"] for start in stack.journal("start", flow="dies")} == {1}
    assert "This cycle was cut off, because its worker died" in stack.messages(sent[0])


@pytest.mark.parametrize("victim", ["worker", "runner"])
def test_after_a_kill_the_cycles_in_progress_run_again_at_the_same_attempt(stack, victim):
    (stack.folder / "hold").touch()
    scripts = [{"key": n % 10, "do": "hang", "while": "hold"} for n in range(20)]
    sent = together(stack, "killed", scripts)
    until(lambda: stack.get("flows/killed")["counts"]["RUNNING"] == 10)
    assert stack.get("flows/killed")["waiting"] == 10
    worker = until(lambda: stack.journal("start", id=sent[9]))[0]["pid"]
    os.kill(worker if victim == "worker" else stack.pid("serve runner"), signal.SIGKILL)
    until(lambda: len(stack.journal("start", id=sent[9])) == 2)
    (stack.folder / "hold").unlink()
    assert set(statuses(stack, sent)) == {"SUCCESS"}
    attempts = [[start["attempt"] for start in stack.journal("start", id=one)] for one in sent]
    assert attempts[9:] == [[1, 1]] + [[1]] * 10


def test_a_sender_gets_its_reply_while_another_waits(stack):
    post = partial(stack.http.post, "/hooks/replies")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(post, json={"key": 1, "do": "hang"})
        (slow,) = until(lambda: stack.journal("start", flow="replies"))
        reply = post(json={"key": 2, "n": 7, "do": "respond"})
        assert (reply.status_code, reply.json()) == (201, {"n": 7})
        assert post(json={"key": 2, "do": "fail"}).status_code == 500
        assert not waiting.done()
        stack.cli("cancel", slow["id"])


def test_a_throttle_spaces_the_starts_and_when_skips_without_a_permit(stack):
    sent = together(stack, "choosy", ({"key": k, "n": k % 2, "sleep": 1} for k in range(24)))
    assert statuses(stack, sent) == ["SKIPPED", "SUCCESS"] * 12
    times = [start["time"] for start in stack.journal("start", flow="choosy")]
    last_sent = datetime.fromisoformat(stack.settled(sent[-1])["receivedAt"])
    assert times[-1] > last_sent.timestamp() + 8 * 0.25
    assert any(later - earlier < 1 for earlier, later in pairwise(times)), "they overlap"


def test_many_cycles_wait_for_their_children_at_once(stack):
    assert set(statuses(stack, together(stack, "parent", [{}] * 40))) == {"SUCCESS"}
    assert len(stack.journal("commit", flow="child")) == 40


def test_a_successor_gets_a_held_key_that_nothing_has_passed(stack):
    (stack.folder / "broken").touch()
    sent = [stack.send("stays", {"key": 1, "do": "fail", "while": "broken"}) for _ in range(3)]
    assert statuses(stack, sent) == ["QUEUED"] * 3
    (stack.folder / "broken").unlink()
    stack.apply(TOML.replace("[flows.stays]", "[flows.heir]"))
    assert statuses(stack, sent) == ["SUCCESS"] * 3


def test_a_failure_keeps_no_key_waiting_for_a_fresh_worker_when_there_is_none(project):
    stack = project(flow("orders", MANY, webhook=KEY)).up("--workers", 1)
    stack.running(stack.send("orders", {"key": 1, "do": "hang"}))
    assert stack.settled(stack.send("orders", {"key": 2, "do": "fail"}))["lastError"]
    assert stack.settled(stack.send("orders", {"key": 3}))["status"] == "SUCCESS"


def test_a_successor_never_runs_what_has_passed_a_held_key(stack):
    held, passed = (stack.send("leaves", s) for s in ({"key": 1, "do": "fail"}, {"key": 2}))
    assert statuses(stack, [held, passed]) == ["QUEUED", "SUCCESS"]
    until(lambda: not stack.get("runs", flow="leaves", status="RUNNING")["items"])
    renamed = TOML.replace("[flows.leaves]", "[flows.follows]")
    assert "triggers still wait" in stack.apply(renamed, "--force", ok=False)
    stack.apply(renamed, "--discard-waiting")
    fresh = stack.settled(stack.send("leaves", {"key": 1}))
    assert [start["id"] for start in stack.journal("start", flow="follows")] == [fresh["id"]]
    assert statuses(stack, [held, passed]) == ["SKIPPED", "SUCCESS"]


def test_a_mistyped_key_is_named_and_can_be_corrected_while_triggers_wait(project):
    stack = project(flow("orders", MANY, webhook='key = "json:$.key"')).up()
    stack.post("flows/orders/deactivate")
    sent = [stack.send("orders", {"key": number}) for number in range(20)]
    assert "finds no json:$.key in its latest deliveries" in stack.findings()
    corrected = flow("orders", MANY, webhook=KEY)
    assert "with --force, new triggers may pass them" in stack.apply(corrected, ok=False)
    stack.apply(corrected, "--force")
    sent.append(stack.send("orders", {"key": 1}))
    stack.post("flows/orders/activate")
    assert set(statuses(stack, sent)) == {"SUCCESS"}
    until(lambda: not stack.findings())


def test_a_held_key_keeps_its_own_bodies_and_no_others_through_retention(project):
    policies = '[policies]\npayload_retention = "2s"\nhistory_retention = "3s"\n'
    stack = project(policies + flow("orders", MANY, webhook=KEY)).up()
    (stack.folder / "broken").touch()
    held = stack.send("orders", {"key": 1, "do": "fail", "while": "broken"})
    passed = [stack.send("orders", {"key": 2, "pad": "x" * size}) for size in (1, 100_000)]
    behind = stack.send("orders", {"key": 1})
    for one in passed:
        until(lambda one=one: stack.journal("start", id=one))
        until(lambda one=one: stack.admin("GET", f"triggers/{one}/payload").status_code == 404)
    assert stack.get("flows/orders")["waiting"] == 2
    stack.stop()
    for file in (stack.data / "projection").iterdir():
        file.unlink()
    assert held in stack.up().settled(behind)["waitingFor"]
    assert (stack.get("flows/orders")["held"], "lost" in stack.findings()) == (1, False)
    (stack.folder / "broken").unlink()
    stack.post("flows/orders/activate")
    until(lambda: stack.journal("commit", id=behind))
    assert [start["id"] for start in stack.journal("start")][3:] == [held, behind]


def test_a_plan_counts_runs_exactly_and_a_used_up_one_makes_deliveries_wait(project):
    plan = 'plan = "small"\n[plans.small]\nmonthly_runs = 2\n'
    stack = project(plan + flow("orders", "concurrency = 300", webhook=KEY)).up()
    sent = together(stack, "orders", ({"key": n} for n in range(250)))
    until(lambda: "used up" in stack.findings())
    until(lambda: not stack.get("runs", status="RUNNING")["items"])
    assert len(stack.get("runs")["items"]) == stack.get("usage")["runs"] == 2
    assert stack.get("flows/orders")["counts"]["SUCCESS"] == 200
    assert "next month" in stack.get(f"triggers/{sent[200]}")["waitingFor"]
