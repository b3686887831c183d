"""Workers are replaced when they are spoilt, and there are never too few or too many."""

import psutil
import pytest

from tests.harness.stack import alive, flow, url_flow
from tests.harness.waiting import until

STEPS = """
import asyncio, decimal, io, logging, logging.config, os, signal, subprocess, sys, threading, time
from scripted import note

def rewrap(): sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "ascii")
def silence(): logging.config.dictConfig({"version": 1, "root": {"handlers": []}})
def disable(): logging.config.dictConfig({"version": 1})
def round_off(): decimal.getcontext().prec = 3
def environ(): os.environ["LEFT_BEHIND"] = "1"
def alarm(): signal.alarm(1)
def task(): kept.append(asyncio.get_event_loop().create_task(chatter()))
def thread(): threading.Timer(0.5, print, ["from another flow"]).start()
async def chatter():
    while not await asyncio.sleep(0.01): print("from another flow")

kept, connection, logger = [], {"open": True}, logging.getLogger("shop")

def spoil(ctx):
    globals()[ctx.trigger.json()["how"]]()
    print("spoilt")

async def bystander(ctx):
    await asyncio.sleep(ctx.trigger.json()["wait"])
    print("ä", decimal.Decimal("1234.56") + 0, os.environ.get("LEFT_BEHIND"))
    logger.warning("logged")

def uses_connection(ctx):
    note(ctx, "start", pid=os.getpid())
    if not connection["open"]: raise ConnectionError("the server closed the connection")
    connection["open"] = False

def leaks(ctx):
    note(ctx, "start", pid=os.getpid())
    kept.append(b"x" * 20 * 2**20), time.sleep(0.03)

def exits(ctx):
    ctx.on_commit(lambda: note(ctx, "commit"))
    sys.exit(0)

def backgrounds(ctx):
    os.system("nohup sleep 100 >/dev/null 2>&1 & echo $! > background")

def kills_the_runner(ctx):
    note(ctx, "start"), os.kill(os.getppid(), signal.SIGKILL), time.sleep(10)
"""
LOGS = """
import logging
logging.basicConfig(filename="own.log", level=logging.INFO, format="%(levelname)s %(message)s")
def step(ctx): logging.info("to both")
"""
DJANGO = """
from pathlib import Path
def step(ctx): pass
def close_old_connections():
    with Path("closed").open("a") as file: file.write("x")
"""


def python(name):
    return f'[{{ python = "{name if ":" in name else "more:" + name}" }}]'


def started(make, toml, *flags):
    stack = make(toml)
    (stack.folder / "more.py").write_text(STEPS)
    (stack.folder / "logs.py").write_text(LOGS)
    return stack.up(*flags)


@pytest.fixture(scope="module")
def stack(module_project):
    names = ("spoil", "bystander", "leaks", "exits", "backgrounds")
    toml = "".join(flow(name, steps=python(name)) for name in names)
    toml += flow("connects", 'retry = { delay = "1s" }', steps=python("uses_connection"))
    toml += flow("fails", 'retry = { attempts = 60, delay = "10ms", max_delay = "10ms" }')
    toml += flow("logs", steps=python("logs:step"))
    toml += flow("nohup", steps='[{ command = ["sh", "-c", "sleep 100 & echo $! > background"] }]')
    toml += flow("parent", steps='[{ flow = "child" }]')
    toml += f'[flows.child]\non_error = "park"\nsteps = {python("more:spoil")}\n'
    toml += url_flow("alarming", 'on_failure = "alarm"')
    toml += f"[flows.alarm]\nsteps = {python('uses_connection')}\n"
    return started(module_project, toml, "--workers", 1, "--worker-memory", "100MiB")


@pytest.mark.parametrize(
    "how", ["rewrap", "silence", "disable", "round_off", "environ", "alarm", "task", "thread"]
)
def test_what_one_flow_does_to_its_process_changes_nothing_for_another(stack, how):
    assert "spoilt" in stack.messages(stack.send("spoil", {"how": how}))
    after = stack.send("bystander", {"wait": 1.1 if how in ("alarm", "thread") else 0.05})
    assert stack.messages(after)[2:] == ["ä 1234.56 None", "logged", "Cycle ended SUCCESS"]
    stack.post("flows/spoil/activate")


def test_basic_config_writes_its_file_as_in_plain_python(stack):
    assert stack.messages(stack.send("logs"))[2:-1] == ["to both"]
    assert (stack.folder / "own.log").read_text() == "INFO to both\n"


def test_a_retry_gets_past_a_dead_connection_in_the_worker(stack):
    stack.settled(stack.send("connects"))
    second = stack.settled(stack.send("connects"))
    assert (second["status"], second["runs"][0]["attempts"]) == ("SUCCESS", 2)


def test_a_flow_that_always_fails_starts_only_a_few_workers(stack):
    trigger = stack.settled(stack.send("fails", {"do": "fail"}))
    starts = stack.journal("start", id=trigger["id"])
    assert len(starts) == 60
    assert 2 <= len({start["pid"] for start in starts}) <= 8


def test_djangos_old_connections_are_closed_around_each_cycle(project, tmp_path):
    (tmp_path / "django").mkdir()
    (tmp_path / "django" / "__init__.py").touch()
    (tmp_path / "django" / "db.py").write_text(DJANGO)
    steps = python("django.db:step")
    toml = flow("plain", steps=steps) + flow("shared", "concurrency = 5", steps=steps)
    stack = project(toml, {"PYTHONPATH": str(tmp_path)}).up()
    closed = stack.folder / "closed"
    for name in ("plain", "shared"):
        stack.settled(stack.send(name))
        closed.write_text("")
        assert stack.settled(stack.send(name))["status"] == "SUCCESS"
        until(lambda: len(closed.read_text()) >= 2)


def test_a_worker_that_keeps_growing_is_replaced_within_a_run(stack):
    stack.post("flows/leaks/deactivate")
    sent = [stack.send("leaks") for _ in range(20)]
    stack.post("flows/leaks/activate")
    assert stack.settled(sent[-1])["status"] == "SUCCESS"
    starts = stack.journal("start", flow="leaks")
    assert [start["id"] for start in starts] == sent
    assert 3 <= len({start["pid"] for start in starts}) <= 4


def test_sys_exit_0_is_success(stack):
    trigger = stack.settled(stack.send("exits"))
    assert (trigger["status"], len(stack.journal("commit", flow="exits"))) == ("SUCCESS", 1)


@pytest.mark.parametrize("name", ["backgrounds", "nohup"])
def test_a_process_left_in_the_background_ends_with_its_run(stack, name):
    assert stack.settled(stack.send(name))["status"] == "SUCCESS"
    until(lambda: not alive(int((stack.folder / "background").read_text())))


def test_a_child_flow_that_parks_keeps_its_failed_trigger(stack):
    stack.settled(stack.send("parent"))
    (child,) = until(lambda: stack.get("triggers", flow="child", status="ERROR")["items"])
    assert child["runs"][0]["parked"]
    assert stack.post("triggers/replay", json={"ids": [child["id"]]})["count"] == 1


def test_an_alarm_whose_flow_fails_is_retried(stack):
    for _ in range(2):
        stack.settled(stack.called("alarming", json={"do": "permanent"}))
    until(lambda: stack.get("flows/alarm")["counts"]["SUCCESS"] == 2)
    assert len(stack.journal("start", flow="alarm")) > 2


def test_a_delivery_that_takes_the_runner_down_fails_and_lets_long_steps_end(project):
    toml = flow("poison", 'on_error = "park"', steps=python("kills_the_runner")) + flow("long")
    stack = started(project, toml)
    long = stack.send("long", {"sleep": 4})
    until(lambda: stack.journal("start", id=long), 60)
    poison = stack.send("poison")
    ended = stack.get(f"triggers/{poison}", wait=39)
    assert (ended["status"], "while nothing else ran" in ended["lastError"]) == ("ERROR", True)
    assert len(stack.journal("start", id=poison)) == 5
    assert (stack.settled(long)["status"], stack.settled(long)["lastError"]) == ("SUCCESS", None)


def test_a_flow_without_a_worker_is_told_who_holds_them(project):
    lanes = 'key = "json:key"\nlanes = 16'
    toml = flow("first", webhook=lanes) + flow("second", webhook=lanes) + flow("healthy")
    stack = project(toml).up("--workers", 4)
    (stack.folder / "hold").touch()
    for name, held in (("first", 3), ("second", 4)):
        for key in range(10):
            stack.send(name, {"key": key, "do": "hang", "while": "hold"})
        until(lambda held=held: len(stack.journal("start")) == held)
    healthy, named = stack.send("healthy"), "the workers are held by first (3), second (1)"
    until(lambda: named in stack.get(f"triggers/{healthy}")["waitingFor"])
    until(lambda: named in stack.findings())
    (stack.folder / "hold").unlink()
    assert stack.settled(healthy)["status"] == "SUCCESS"


def test_flows_that_wait_for_another_take_a_bounded_number_of_processes(project):
    waits = '[{ flow = "child", wait = true }]'
    toml = "".join(flow(f"parent{n}", steps=waits) for n in range(12))
    stack = started(project, toml + f"[flows.child]\nsteps = {python('leaks')}\n", "--workers", 2)
    runner, most = psutil.Process(stack.pid("serve runner")), 0
    for number in range(12):
        stack.send(f"parent{number}")
    while len(stack.get("runs", status="SUCCESS")["items"]) < 24:
        # One of the runner's children is its warden.
        most = max(most, len(runner.children()) - 1)
    assert 3 <= most <= 5
