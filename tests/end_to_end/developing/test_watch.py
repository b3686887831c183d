"""`tidegate up --watch`."""

import pytest

from tests.harness.stack import flow
from tests.harness.waiting import until

STEP = "def step(ctx):\n    ctx.log('begun')\n    ctx.log({!r})\n"
TOML = flow("f", steps='[{ python = "own:step" }]') + flow("g", steps='[{ command = ["true"] }]')


@pytest.fixture(scope="module")
def stack(module_project):
    made = module_project(TOML)
    (made.folder / "own.py").write_text(STEP.format("first"))
    return made.up("--watch")


def save(stack, name, text, said="Applied in"):
    before = stack.output().count(said)
    (stack.folder / name).write_text(text)
    until(lambda: stack.output().count(said) > before, what=said)


def last_line(stack):
    return stack.messages(stack.send("f", {}))[-2]


def test_saved_code_runs_and_its_log_is_printed(stack):
    save(stack, "own.py", STEP.format("second \x1b[2J") + "    breakpoint()\n")
    trigger = stack.send("f", {})
    until(lambda: f"f {trigger} SUCCESS" in stack.output() and "second \\x1b[2J" in stack.output())
    assert "Passed over a breakpoint()" in stack.messages(trigger)[-2]


def test_a_new_package_is_watched_too(stack):
    (stack.folder / "deep/er").mkdir(parents=True)
    save(stack, "deep/er/code.py", STEP.format("deep"))
    save(stack, "own.py", "from deep.er.code import step\n")
    save(stack, "deep/er/code.py", STEP.format("deeper"))
    assert last_line(stack) == "deeper"


def test_an_error_keeps_the_last_good_version(stack):
    save(stack, "own.py", STEP.format("good"))
    save(stack, "own.py", "import not_installed\n" + STEP.format("bad"), "No module named")
    save(stack, "tidegate.toml", TOML + "= oops\n", "not valid TOML")
    assert last_line(stack) == "good"
    (stack.folder / "own.py").write_text(STEP.format("good"))
    save(stack, "tidegate.toml", TOML + "# mended\n")


def test_a_change_to_the_env_file_reloads_the_code_and_tries_a_refused_save_again(stack):
    reads = "from pathlib import Path\nTEXT = Path('.env').read_text()\n"
    save(stack, "own.py", f"{reads}def step(ctx):\n    ctx.log(TEXT)\n", "FileNotFoundError")
    save(stack, ".env", "A=1")
    assert last_line(stack) == "A=1"
    save(stack, "own.py", f"# {reads!r}\n\n\n" + STEP.format("plain"))


def test_a_refused_save_does_not_claim_to_hold_back_the_env_file(stack):
    save(stack, "tidegate.toml", TOML + "oops\n", "Not applied")
    save(stack, ".env", "A=3", "does not hold back the change to .env")
    save(stack, "tidegate.toml", TOML + "# mended\n")


def test_a_log_file_that_keeps_growing_in_the_folder_holds_up_no_change(stack):
    before = stack.output().count("Applied in")
    (stack.folder / ".env").write_text("A=2")
    with (stack.folder / "busy.log").open("ab", buffering=0) as log:
        until(lambda: log.write(b".") and stack.output().count("Applied in") > before)


def test_a_half_saved_file_harms_nothing_even_if_it_is_valid(stack):
    save(stack, "own.py", STEP.format("whole"))
    save(stack, "own.py", STEP.rpartition("    ctx")[0], "own.py looks half saved")
    assert last_line(stack) == "whole"
    save(stack, "own.py", STEP.format("whole again"))
    save(stack, "tidegate.toml", TOML.partition("[webhooks.g]")[0], "toml looks half saved")
    assert stack.settled(stack.send("g", {}))["status"] == "SUCCESS"
    save(stack, "tidegate.toml", TOML + "# whole again\n")
    assert "- flows.g" not in stack.output()


def test_a_fix_resumes_a_flow_that_failed_but_not_one_that_was_switched_off(stack):
    stack.post("flows/g/deactivate")
    save(stack, "own.py", "def step(ctx):\n    raise ValueError('not yet')\n")
    trigger = stack.send("f", {})
    until(
        lambda: f"f {trigger} failed" in stack.output() and "ValueError: not yet" in stack.output()
    )
    save(stack, "own.py", STEP.format("mended"))
    until(lambda: stack.get(f"triggers/{trigger}")["status"] == "SUCCESS")
    assert not stack.get("flows/g")["active"]


def test_it_stops_cleanly(stack):
    assert stack.stop() == 0
    assert "Traceback" not in stack.output().rpartition("Stopping")[2]
