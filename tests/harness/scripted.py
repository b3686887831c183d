"""The step that tests run. It is copied into their projects, and does what the body says.

{"do": "fail" | "hang" | "die" | "warn" | ..., "while": "a file that must exist for that"}
"""

import asyncio
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tidegate import Permanent


def note(ctx, what, **more):
    entry = {"what": what, "id": ctx.trigger.id, "flow": ctx.flow, "time": time.time(), **more}
    with Path(__file__).with_name("journal").open("a") as journal:
        journal.write(json.dumps(entry, default=str) + "\n")


def step(ctx):
    script = json.loads(ctx.trigger.body or "{}")
    note(ctx, "start", n=script.get("n"), attempt=ctx.attempt, pid=os.getpid(), run=ctx.run_id)
    ctx.on_commit(lambda: note(ctx, "commit"))
    ctx.on_rollback(lambda: note(ctx, "rollback"))
    time.sleep(script.get("sleep", 0))
    if "do" in script and Path(script.get("while", ".")).exists():
        ACTIONS[script["do"]](ctx, script)
    note(ctx, "end")


def _fail(ctx, script):
    raise RuntimeError(script.get("text", "scripted failure"))


def _hang(ctx, script):
    while Path(script.get("while", ".")).exists():
        time.sleep(0.01)


def _hang_with_children(ctx, script):
    children = [
        subprocess.Popen(["sleep", "100"], start_new_session=escapes) for escapes in (False, True)
    ]
    note(ctx, "children", pids=[child.pid for child in children])
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _hang(ctx, script)


def _talk(ctx, script):
    print("by print")
    logging.getLogger("shop").warning("by logging")
    subprocess.run(["echo", "by a child"], check=True)
    ctx.log("by ctx.log")
    sys.stderr.write("without a newline")


def _die(ctx, script):
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)


def _permanent(ctx, script):
    raise Permanent("no use trying again")


def _fork(ctx, script):
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def _make_a_mess(ctx, script):
    os.chdir("/")
    os.environ["LEFT_BEHIND"] = "1"
    asyncio.get_event_loop().close()


ACTIONS = {
    "fork": _fork,
    "permanent": _permanent,
    "flaky": lambda ctx, script: ctx.attempt > script["times"] or _fail(ctx, script),
    "respond": lambda ctx, script: ctx.respond(status=201, body={"n": script.get("n")}),
    "make_a_mess": _make_a_mess,
    "stray_signal": lambda ctx, script: os.kill(os.getpid(), signal.SIGUSR1),
    "fail": _fail,
    "hang": _hang,
    "hang_with_children": _hang_with_children,
    "die": _die,
    "exit": lambda ctx, script: sys.exit(3),
    "warn": lambda ctx, script: ctx.warn("scripted warning"),
    "talk": _talk,
    "print": lambda ctx, script: [print(script["text"]) for _ in range(script.get("times", 1))],
}


async def async_step(ctx):
    async def later(what):
        await asyncio.sleep(0)
        note(ctx, what)

    ctx.on_commit(lambda: later("commit"))
    ctx.on_rollback(lambda: later("rollback"))
    note(ctx, "start")
    await asyncio.sleep(ctx.trigger.json().get("sleep", 0))
    return "from async"


def describe(ctx):
    """Notes everything that a step can see."""
    trigger = ctx.trigger
    note(
        ctx,
        "seen",
        sha256=hashlib.sha256(trigger.body).hexdigest(),
        json=_json(trigger),
        method=trigger.method,
        headers=list(trigger.headers.items()),
        query=list(trigger.query.items()),
        variables={name: _shown(value) for name, value in ctx.variables.items()},
        props=ctx.props,
        results=ctx.results,
        environment=dict(os.environ),
        cwd=Path.cwd(),
    )


def _json(trigger):
    try:
        return trigger.json()
    except ValueError:
        return None


def _shown(value):
    if isinstance(value, Path) and value.is_file():
        return {"name": value.name, "content": value.read_bytes().decode("latin-1")}
    return value


def describe_form(ctx):
    files = [(name, _shown(path)) for name, path in ctx.trigger.files.items()]
    note(ctx, "seen", form=list(ctx.trigger.form.items()), files=files)
