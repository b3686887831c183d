"""What one flow's step does to the worker must not reach the next flow."""

import pytest

from tests.harness.stack import alive, flow
from tests.harness.waiting import until

BYSTANDER = """[
    { python = "scripted:async_step" },
    { command = ["sh", "-c", "test -f tidegate.toml && test -z $LEFT_BEHIND"] },
]"""
ESCAPES = """[{ command = ["timeout", "50", "sh", "-c", "echo $$ > pid; exec sleep 50"] }]"""
KINDS = ("fork", "make_a_mess", "stray_signal")


@pytest.fixture(scope="module")
def stack(module_project):
    toml = "".join(map(flow, KINDS)) + flow("bystander", steps=BYSTANDER)
    toml += flow("escapes", 'max_runtime = "4s"', steps=ESCAPES)
    huge = 'variables.iccid = { type = "number", default = 89490200001234567890 }'
    toml += flow("huge", huge, steps='[{ python = "scripted:describe" }]')
    return module_project(toml).up("--workers", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_flow_finds_a_clean_worker(stack, kind):
    assert stack.settled(stack.send("bystander", {}))["status"] == "SUCCESS"
    odd = stack.settled(stack.send(kind, {"do": kind}))
    assert odd["status"] == ("QUEUED" if kind == "stray_signal" else "SUCCESS")
    after = stack.settled(stack.send("bystander", {}))
    assert after["status"] == "SUCCESS"
    assert [entry["what"] for entry in stack.journal(id=after["id"])] == ["start", "commit"]
    assert len(stack.journal("commit", id=odd["id"])) <= 1
    assert not stack.get("runs", status="CANCELLED")["items"]


def test_max_runtime_reaches_a_commands_children_in_other_groups(stack):
    assert "max_runtime" in stack.settled(stack.send("escapes"))["lastError"]
    until(lambda: not alive(int((stack.folder / "pid").read_text())))


def test_a_number_of_any_size_reaches_the_step(stack):
    assert stack.seen(stack.send("huge"))["variables"] == {"iccid": 89490200001234567890}
