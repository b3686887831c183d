"""Status routes and commands, and promise 6."""

import json
import re
import shutil
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.harness import ROOT
from tests.harness.stack import flow
from tests.harness.waiting import until


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project('timezone = "Asia/Tokyo"\n' + flow("good") + flow("bad")).up()
    stack.good = [stack.send("good", {"do": "talk"}) for _ in range(5)]
    stack.bad = [stack.send("bad", script) for script in ({"do": "warn"}, {"do": "fail"}, {})]
    stack.settled(stack.good[-1]), stack.settled(stack.bad[-1])
    return stack


def pages(stack, route, **filters):
    items, cursor = [], ""
    while cursor is not None:
        page = stack.get(route, limit=2, cursor=cursor, **filters)
        assert len(page["items"]) <= 2
        items, cursor = items + page["items"], page["next"]
    return items


def found(stack, **filters):
    return [trigger["id"] for trigger in pages(stack, "triggers", **filters)][::-1]


def test_triggers_are_searched_by_flow_status_and_time(stack):
    assert found(stack, flow="", status="") == stack.good + stack.bad
    assert found(stack, flow="bad") == found(stack, webhook="bad") == stack.bad
    assert found(stack, status="SUCCESS") == stack.good
    assert found(stack, status="QUEUED") == stack.bad[1:]
    assert found(stack, flow="bad", status="WARNING") == stack.bad[:1]
    assert found(stack, flow="good", status="QUEUED") == found(stack, flow="' OR 1 --") == []
    split = stack.get(f"triggers/{stack.bad[0]}")["receivedAt"]
    assert (found(stack, until=split), found(stack, since=split)) == (stack.good, stack.bad)
    local = datetime.fromisoformat(split).astimezone(ZoneInfo("Asia/Tokyo")).replace(tzinfo=None)
    assert found(stack, since=local.isoformat()) == stack.bad


def test_flows_and_runs_show_their_counts(stack):
    bad, good = pages(stack, "flows")
    assert (good["active"], good["reason"], good["counts"]["SUCCESS"]) == (True, None, 5)
    assert (bad["active"], bad["waiting"], bad["counts"]["WARNING"]) == (False, 2, 1)
    assert sum(run["cycles"] for run in pages(stack, "runs", flow="good")) == 5
    (failed,) = pages(stack, "runs", status="ERROR")
    assert "scripted failure" in stack.get(f"runs/{failed['id']}")["log"][-2]["message"]


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "cause"),
    [
        ("GET", "flows/goood", None, 404, 'did you mean "good"'),
        ("POST", "flows/nope/activate", None, 404, "no flow"),
        ("GET", "webhooks/nope", None, 404, "no webhook"),
        ("GET", "triggers/nope", None, 404, "no such trigger"),
        ("GET", "triggers/nope/payload", None, 404, "no such trigger"),
        ("POST", "runs/a.%3E/cancel", None, 404, "no such run"),
        ("GET", "nope", None, 404, "Not Found"),
        ("DELETE", "runs", None, 405, "Not Allowed"),
        ("GET", "runs?limit=0&t=private", None, 400, "limit"),
        ("GET", "runs?cursor=x", None, 400, "cursor"),
        ("GET", "triggers?status=DONE", None, 400, "status"),
        ("GET", "triggers?since=yesterday", None, 400, "since"),
        ("GET", "triggers/x?wait=soon", None, 400, "wait"),
        ("PUT", "flows/x", b"{", 400, "not valid JSON"),
        ("PUT", "flows/x", b"[" * 100_000, 400, "not valid JSON"),
        ("PUT", "flows/x", b'{"stepz": []}', 400, 'did you mean "steps"'),
        ("PUT", "flows/a.b", b'{"steps": [{"python": "a:b"}]}', 400, "a name is"),
        ("POST", "apply", b"[]", 400, "must be a table"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_are_problem_details(stack, method, route, body, status, cause):
    reply = stack.admin(method, route, content=body)
    assert (reply.status_code, reply.headers["Content-Type"]) == (
        status,
        "application/problem+json",
    )
    assert cause in reply.json()["detail"]
    assert "private" not in reply.text


def test_every_route_is_documented_and_needs_the_admin_token(stack):
    document = stack.get("openapi.json")
    references = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert references <= set(document["components"]["schemas"])
    routes = [(m, path) for path, methods in document["paths"].items() for m in methods]
    reference = (ROOT / "docs/reference/api.md").read_text()
    assert len(routes) > 15
    for method, path in routes:
        assert re.sub(r"\{\w+_id\}", "{id}", path) in reference
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
            reply = stack.http.request(method, path, headers=headers)
            assert reply.status_code == (200 if path in ("/healthz", "/readyz") else 401)
    assert stack.http.get("/api/openapi.json").status_code == 401


def test_commands_print_tables_and_json(stack):
    assert re.search(r"bad +inactive +bad +2 ", stack.cli("flows"))
    assert f"{stack.url}/hooks/good" in stack.cli("webhooks")
    assert "ERROR" in stack.cli("runs", "bad")
    assert "by a child" in stack.cli("status", stack.good[0])
    assert stack.bad[1] in stack.cli("status", "--status", "queued")
    for command in ("flows", "webhooks", "runs"):
        assert json.loads(stack.cli(command, "--json")) == stack.get(command)
    assert "no trigger or run" in stack.cli("status", "nope", ok=False)
    assert "no run to cancel" in stack.cli("cancel", stack.good[0], ok=False)


def everything(stack):
    lists = {route: pages(stack, route) for route in ("flows", "webhooks", "triggers", "runs")}
    details = [stack.get(f"{r}/{item['id']}") for r in ("triggers", "runs") for item in lists[r]]
    return lists, details


def test_a_deleted_or_damaged_projection_comes_back_the_same(stack):
    before, folder = everything(stack), stack.data / "projection"

    shutil.rmtree(folder)
    until(lambda: stack.admin("GET", f"triggers/{stack.bad[-1]}").status_code == 200)
    assert everything(stack) == before

    stack.stop()
    for path in folder.iterdir():
        path.write_bytes(b"damaged" * 1000)
    stack.up()
    until(lambda: stack.admin("GET", f"triggers/{stack.bad[-1]}").status_code == 200)
    assert everything(stack) == before
