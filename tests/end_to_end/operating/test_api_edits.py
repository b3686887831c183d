"""Routes that replace a token or a schedule."""

import hashlib
import json

import pytest

from tests.harness.stack import flow
from tests.harness.waiting import until

OLD, KEPT = "old-token-0123456789", "kept-token-0123456789"
STEPS = 'steps = [{ python = "scripted:step" }]'
PROJECT = f"""
variables.kept = {{ type = "secret", env = "KEPT" }}
webhooks.hook = {{ path = "hook", token = "{OLD}" }}
webhooks.secret = {{ path = "secret", token = "${{kept}}" }}
flows.hook = {{ {STEPS}, webhook = "hook" }}
flows.url = {{ {STEPS}, url_trigger = {{ id = "url", token = "{OLD}", when_busy = "queue" }} }}
flows.secret = {{ {STEPS}, url_trigger = {{ id = "secret", token = "${{kept}}" }} }}
flows.timed = {{ {STEPS} }}
{flow("open")}
"""


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(PROJECT, {"KEPT": KEPT}).up()


def knock(stack, route, token):
    kind, name = route.split("/")
    if kind == "flows":
        return stack.call(name, t=token).status_code
    headers = {"Authorization": f"Bearer {token}"}
    return stack.http.post(f"/hooks/{name}", headers=headers).status_code


@pytest.mark.parametrize("route", ["webhooks/hook", "flows/url"])
def test_a_new_token_replaces_the_old_at_once_and_is_not_stored(stack, route):
    assert knock(stack, route, OLD) == 200
    first, second = (stack.post(f"{route}/token")["token"] for _ in range(2))
    assert [knock(stack, route, token) for token in (OLD, first, second)] == [401, 401, 200]
    assert second not in json.dumps(stack.get("project")) + stack.output()
    stored = [path for path in stack.data.rglob("*.blk") if path.is_file()]
    assert stored
    assert not any(second.encode() in path.read_bytes() for path in stored)


def test_applying_the_unchanged_file_does_not_bring_an_old_token_back(stack):
    token = stack.post("webhooks/hook/token")["token"]
    stack.cli("apply")
    assert [knock(stack, "webhooks/hook", one) for one in (OLD, token)] == [401, 200]
    assert f"sha256:{hashlib.sha256(token.encode()).hexdigest()}" in stack.cli("export")


@pytest.mark.parametrize(
    ("route", "status", "cause"),
    [
        ("webhooks/secret", 409, 'the secret "kept"'),
        ("flows/secret", 409, 'the secret "kept"'),
        ("webhooks/open", 409, "public"),
        ("flows/timed", 409, "no URL trigger"),
        ("webhooks/nope", 404, "no webhook"),
        ("flows/nope", 404, "no flow"),
    ],
)
def test_a_rotation_that_cannot_work_says_why_and_changes_nothing(stack, route, status, cause):
    before = stack.get("project")
    reply = stack.admin("POST", f"{route}/token")
    assert reply.status_code == status, reply.text
    assert cause in reply.json()["detail"]
    assert stack.get("project") == before


def test_a_schedule_is_set_fires_and_is_removed(stack):
    before = stack.get("flows/timed")["definition"]
    status = stack.admin("PUT", "flows/timed/schedule", json={"every": "1s"}).json()
    assert status["definition"] == before | {"schedule": {"every": "1s"}}
    assert status["nextRun"]
    until(lambda: stack.journal("end", flow="timed"))
    assert stack.admin("DELETE", "flows/timed/schedule").status_code == 204
    status = stack.get("flows/timed")
    assert (status["definition"], status["nextRun"]) == (before, None)


@pytest.mark.parametrize(
    ("method", "name", "schedule", "status", "cause"),
    [
        ("PUT", "timed", {"evry": "1h"}, 400, 'did you mean "every"'),
        ("PUT", "timed", {"cron": "61 * * * *"}, 400, "cron"),
        ("PUT", "timed", {"every": "1h", "timezone": "Mars/Base"}, 400, "timezone"),
        ("PUT", "timed", {}, 400, "every"),
        ("PUT", "nope", {"every": "1h"}, 404, "no flow"),
        ("DELETE", "nope", None, 404, "no flow"),
    ],
)
def test_a_wrong_schedule_changes_nothing(stack, method, name, schedule, status, cause):
    before = stack.get("project")
    reply = stack.admin(method, f"flows/{name}/schedule", json=schedule)
    assert reply.status_code == status, reply.text
    assert cause in reply.json()["detail"]
    assert stack.get("project") == before
