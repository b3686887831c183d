"""Which Python code a runner runs, and what `apply` says about it."""

import json
import tarfile
from contextlib import closing

import pytest

from tests.harness import ROOT
from tests.harness.stack import Stack, flow
from tests.harness.waiting import until

SECRET = "hunter2-of-the-import"
STEP = """
import os
import scripted

def step(ctx):
    scripted.step(ctx)
    from lib import late
    scripted.note(ctx, "saw", versions=[{0!r}, late.VERSION], file=late.__file__, cwd=os.getcwd())
    if ctx.trigger.json().get("raise"):
        raise ValueError("line of {0}")
"""
STEPS = '[{ python = "versioned:step" }]'
TOML = (
    flow("laned", steps=STEPS, webhook='key = "json:n"\nlanes = 4')
    + flow("other", 'on_error = "park"', steps=STEPS)
    + flow("busy")
)


def write_code(folder, version):
    (folder / "lib").mkdir(exist_ok=True)
    (folder / "versioned.py").write_text(STEP.format(version))
    (folder / "lib" / "late.py").write_text(f"VERSION = {version!r}")


def saw(stack, name):
    trigger = stack.send(name, {"n": 0})
    return until(lambda: stack.journal("saw", id=trigger))[0]


@pytest.fixture(scope="module")
def running(module_project):
    stack = module_project(TOML, {"IMPORT_KEY": SECRET})
    write_code(stack.folder, "old")
    return stack.up()


@pytest.fixture
def stack(running):
    write_code(running.folder, "old")
    assert "Python code is reloaded" in running.apply(TOML)
    return running


def test_new_workers_and_late_imports_run_the_applied_code(stack):
    write_code(stack.folder, "edited")
    assert stack.admin("PUT", "flows/other/schedule", json={"every": "9h"}).is_success
    assert stack.admin("DELETE", "flows/other/schedule").is_success
    (stack.folder / "hold").touch()
    ids = [stack.send("laned", {"n": n, "do": "hang", "while": "hold"}) for n in range(12)]
    until(lambda: len({s["pid"] for s in stack.journal("start") if s["id"] in ids}) > 2)
    (stack.folder / "hold").unlink()
    assert {stack.settled(one)["status"] for one in ids} == {"SUCCESS"}
    seen = [entry for entry in stack.journal("saw") if entry["id"] in ids]
    assert {version for entry in seen for version in entry["versions"]} == {"old"}
    assert (seen[0]["file"], seen[0]["cwd"]) == (f"{stack.folder}/lib/late.py", str(stack.folder))
    log = "\n".join(stack.messages(stack.send("other", {"raise": True})))
    assert 'raise ValueError("line of old")' in log

    stack.cli("apply", "--dry-run")
    assert saw(stack, "laned")["versions"] == ["old", "old"]
    stack.cli("apply")
    assert saw(stack, "laned")["versions"] == ["edited", "edited"]


def test_activate_reloads_one_flow_and_disturbs_no_other(stack):
    (stack.folder / "hold").touch()
    stack.post("flows/busy/deactivate")
    ids = [stack.send("busy", {"do": "hang", "while": "hold"}) for _ in range(3)]
    stack.post("flows/busy/activate")
    until(lambda: stack.journal("start", id=ids[0]))
    write_code(stack.folder, "mended")
    stack.post("flows/laned/activate")
    assert saw(stack, "laned")["versions"] == ["mended", "mended"]
    assert saw(stack, "other")["versions"] == ["old", "old"]
    (stack.folder / "hold").unlink()
    stack.settled(ids[-1])
    assert len({(s["run"], s["pid"]) for s in stack.journal("start") if s["id"] in ids}) == 1


def test_a_step_that_cannot_be_imported_refuses_the_apply(stack):
    (stack.folder / "versioned.py").write_text("import not_installed\ndef step(ctx): ...")
    for flags in (["--dry-run"], ["--force"]):
        said = stack.apply(TOML + flow("new"), *flags, ok=False)
        assert "No module named 'not_installed' (versioned.py, line 1)" in said
    assert stack.admin("GET", "flows/new").status_code == 404
    assert saw(stack, "laned")["versions"] == ["old", "old"]


def test_an_import_gets_no_secret_and_its_error_shows_none(stack):
    leak = f"raise KeyError({SECRET!r}, os.environ.get('IMPORT_KEY'))"
    (stack.folder / "versioned.py").write_text(f"import os\n{leak}\ndef step(ctx): ...")
    secret = '[variables.key]\ntype = "secret"\nenv = "IMPORT_KEY"\n'
    assert "KeyError: ('***', None)" in stack.apply(TOML + secret, ok=False)


def test_apply_says_when_the_runner_sees_other_code(stack, project):
    elsewhere = project(TOML, {"TIDEGATE_URL": stack.url})
    write_code(elsewhere.folder, "never deployed")
    said = elsewhere.cli("apply")
    assert f"{stack.folder} sees other Python code" in said
    assert "is reloaded" not in said


def test_apply_says_when_no_runner_answers(project, broker):
    stack = project(flow("a"))
    stack.serve("gateway", broker)
    until(stack.ready, 40)
    stack.env["TIDEGATE_URL"] = stack.url
    said = stack.cli("apply")
    assert ("no runner answered" in said, "is reloaded" in said) == (True, False)


def test_file_names_of_the_project_break_nothing_of_tidegate(project, tmp_path):
    stack = project()
    call = f'{{ http = {{ url = "{stack.url}/readyz", method = "GET" }} }}'
    own = '{ python = "httpx:step" }'
    stack.write(flow("a", steps=f'[{own}, {call}, {{ python = "scripted:async_step" }}, {own}]'))
    stack.up()
    for name in ("email", "json", "aiohttp", "idna", "brotli", "ssl", "tidegate", "msgspec"):
        (stack.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (stack.folder / "queue.py").write_text("MINE = 'my own queue'")
    (stack.folder / "httpx.py").write_text("def step(ctx):\n  import queue\n  print(queue.MINE)")
    stack.cli("apply", stack.folder, cwd=tmp_path)
    trigger = stack.send("a", {})
    assert stack.settled(trigger)["status"] == "SUCCESS", stack.messages(trigger)
    assert stack.messages(trigger).count("my own queue") == 2


def test_a_link_is_pointed_at_a_new_release(tmp_path):
    current = tmp_path / "current"
    with closing(Stack(tmp_path, "")) as stack:
        # The harness keeps the journal beside the link, and nothing else of a project.
        script = (tmp_path / "scripted.py").read_text()
        (tmp_path / "tidegate.toml").unlink()

        def release(name):
            (folder := tmp_path / name).mkdir()
            journal = script.replace('.with_name("journal")', '.parent.with_name("journal")')
            (folder / "scripted.py").write_text(journal)
            (folder / "tidegate.toml").write_text(TOML)
            write_code(folder, name)
            current.unlink(missing_ok=True)
            current.symlink_to(name)

        release("first")
        stack.up("current", "--workers", 1)
        first = saw(stack, "laned")
        release("second")
        assert saw(stack, "other")["versions"] == ["first", "first"]
        # Two versions of the code take turns in the one slot.
        stack.post("flows/other/activate")
        backlog = [stack.send("laned", {"n": n, "sleep": 0.1}) for n in range(20)]
        assert saw(stack, "other")["versions"] == ["second", "second"]
        assert {stack.settled(one)["status"] for one in backlog} == {"SUCCESS"}
        assert saw(stack, "laned")["versions"] == ["first", "first"]
        assert "Python code is reloaded" in stack.cli("apply", "current")
        second = saw(stack, "laned")
        assert (second["versions"], second["cwd"]) == (["second"] * 2, f"{tmp_path}/second")
        assert "laned" in stack.cli("flows", cwd=current)
        stack.stop()
        stack.up("current")
        assert stack.get(f"triggers/{first['id']}")["status"] == "SUCCESS"
        assert not (current / ".tidegate").exists()
        stack.stop()


def test_a_token_that_was_rotated_in_the_first_release_stays_rotated(project):
    stack, stored = project(), ROOT / "tests/released/stored/format-1"
    expected = json.loads((stored / "expected.json").read_text())
    with tarfile.open(stored / "project.tar.gz") as tar:
        tar.extractall(stack.folder, filter="data")
    (stack.folder / "mended").touch()
    toml, hook = (stack.folder / "tidegate.toml").read_text(), "[webhooks.generated]\n"
    stack.write(toml.replace(hook, f'{hook}description = "new"\n'))
    assert "definitions changed: 1" in stack.up().output()
    for token, status in ((expected["token"], 200), ("from-the-file", 401)):
        assert stack.http.post(expected["webhook"], params={"t": token}).status_code == status
