"""Whole flows in a test, with no broker."""

import pytest

from tests.harness.receiver import receiver
from tidegate import testing
from tidegate.basics.errors import Invalid

CODE = """
def count(ctx):
    ctx.state["seen"] = ctx.state.get("seen", 0) + 1
    ctx.on_commit(lambda: ctx.log("committed"))
    ctx.on_rollback(lambda: ctx.log("rolled back"))
    ctx.emit("t", ctx.state["seen"])

def read_reply(ctx):
    return ctx.results["a"].json()

def not_json(ctx):
    return object()
"""
COUNT = '{ python = "steps:count" }'


@pytest.fixture
def run(tmp_path):
    def run_steps(*steps, lines="", **given):
        (tmp_path / "steps.py").write_text(CODE)
        (tmp_path / "tidegate.toml").write_text(
            '[variables]\nkey = { type = "secret", env = "NOT_SET_" }\n'
            '[webhooks.w]\n[webhooks.paid]\nkey = ["json:shop", "json:id"]\n[topics.t]\n'
            '[flows.child]\nvariables.n = { type = "number" }\nsteps = [{ command = ["false"] }]\n'
            f'[flows.f]\nwebhook = "w"\n{lines}\nsteps = [{", ".join(steps)}]\n'
        )
        return testing.run_flow("f", tmp_path, **given)

    return run_steps


def http(name, url, more=""):
    return f'{{ name = "{name}", http = {{ url = "{url}"{more} }} }}'


def test_only_requests_that_read_are_sent(run):
    with receiver() as server:
        done = run(
            http("a", f"{server.url}/a", ', method = "GET"'),
            http("b", f"{server.url}/b", ', body = { ok = "${steps.a.json.ok}" }'),
            http("c", f"{server.url}/c/${{steps.b.json.id}}", ', method = "GET"'),
            '{ flow = "child", variables = { n = 7 }, wait = true }',
            lines='result = "${steps.b.json.id}"',
        )
    assert [request.path for request in server.requests] == ["/a"]
    assert [(one.step, one.sent) for one in done.requests] == [
        ("a", True),
        ("b", False),
        ("c", False),
    ]
    assert done.requests[1].json() == {"ok": True}
    assert (done.status, done.result) == ("SUCCESS", "<steps.b.json.id>")
    assert done.started == [("child", {"n": 7})]


def test_a_result_is_judged_as_the_reply_would_be(run):
    step, gone = http("a", "http://127.0.0.1:1/", ", ok = [404]"), {"status": 404, "json": None}
    assert run(step, results={"a": gone}).status == "SUCCESS"
    assert "answered 500" in str(run(step, results={"a": gone | {"status": 500}}).error)
    read = '{ python = "steps:read_reply" }'
    assert run(step, read, results={"a": {"status": 500}}).results[1] == {"status": 500}
    assert "was not sent" in str(run(step, read).error)


def test_a_pause_commits_what_came_before_it_once(run):
    wait = 'wait_for = { webhook = "paid", key = ["a", "${trigger.json.id}"], timeout = "3d" }'
    steps = (
        COUNT,
        '{ sleep = "7d" }',
        f'{{ name = "p", {wait} }}',
        f'{{ name = "last", {COUNT[1:]}',
    )
    given = {"json": {"id": 1}, "state": {"seen": 10}, "lines": 'result = "${steps.p.json.sum}"'}
    done = run(*steps, results={"p": {"sum": 5}}, **given)
    assert (done.result, done.state, done.emitted) == (5, {"seen": 12}, [("t", 11), ("t", 12)])
    failed = run(*steps, **given)
    assert "timed out" in str(failed.error)
    assert (failed.state, failed.emitted) == ({"seen": 11}, [("t", 11)])
    assert (failed.log.count("committed"), failed.log.count("rolled back")) == (1, 1)


def test_what_would_fail_in_a_worker_fails_here(run):
    assert "cannot pause" in str(run('{ python = "steps:not_json" }', '{ sleep = "1s" }').error)
    assert "needs a `key`" in str(run(COUNT, lines="concurrency = 5").error)
    assert "NOT_SET_" in str(run('{ command = ["echo", "${key}"] }').error)
    assert run(COUNT, lines='when = { "json:a" = 1 }', json={"a": 2}).status == "SKIPPED"


def test_an_exception_stands_in_for_a_failure(run):
    done = run(COUNT, '{ name = "x", command = ["true"] }', results={"x": TimeoutError("slow")})
    assert (done.status, done.emitted, done.state) == ("ERROR", [], {})
    assert done.log[-2:] == ["step 2 (x): TimeoutError: slow", "rolled back"]


def test_the_log_has_no_secret(run):
    done = run('{ command = ["printf", "is ${key}"] }', variables={"key": "hunter2-hunter2"})
    assert done.log == ["is ***"]


@pytest.mark.parametrize(
    ("given", "hint"),
    [({"results": {"steps:cont": 1}}, 'mean "steps:count"'), ({"variables": {"z": 1}}, "no such")],
)
def test_a_misspelt_name_is_refused(run, given, hint):
    with pytest.raises(Invalid, match=hint):
        run(COUNT, **given)


def test_two_projects_may_name_a_module_alike(tmp_path):
    for name in ("one", "two", "one"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "alike.py").write_text(f"def name(ctx): return {name!r}")
        (folder / "tidegate.toml").write_text('[flows.f]\nsteps = [{ python = "alike:name" }]')
        assert testing.run_flow("f", folder).results == [name]


def test_a_given_value_reaches_the_defaults_that_name_it(run):
    lines = 'variables.auth.default = "Bearer ${key}"\nvariables.plain.default = "a"'
    step = http("a", "http://127.0.0.1:1/", ', headers = { A = "${auth}", B = "${plain}" }')
    [request] = run(step, lines=lines, variables={"key": "k", "plain": "${key}"}).requests
    assert (request.headers["a"], request.headers["b"]) == ("Bearer k", "${key}")


def test_a_secret_that_the_flow_does_not_name_is_hidden_too(run, monkeypatch):
    monkeypatch.setenv("NOT_SET_", "hunter2-hunter2")
    done = run('{ command = ["sh", "-c", "cat; echo $NOT_SET_"] }', body="is hunter2-hunter2")
    assert done.log == ["is ***"]
