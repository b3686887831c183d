"""What each role may do on every route, users' sessions, and who did what."""

import json
import re
from unittest import mock

import httpx
import pytest

from tests.harness.stack import ADMIN_TOKEN, flow, url_flow, with_shop_steps
from tests.harness.waiting import until
from tidegate_gateway import app

ORDER = ("reader", "support", "viewer", "operator", "admin")
TOKENS = {name: f"token-of-the-{name}" for name in ORDER[:-1]} | {"admin": ADMIN_TOKEN}
# Each route is open to this caller and to all after it. `support` is a viewer without payloads.
FROM = {
    "anyone": """GET /healthz, GET /readyz, GET /sign-in, POST /sign-in, GET /static/{name}""",
    "reader": """GET /api/openapi.json, GET /api/events, GET /api/flows, GET /api/flows/{name},
        GET /api/triggers, GET /api/triggers/{trigger_id}, GET /api/runs, GET /api/runs/{run_id},
        GET /api/usage, GET /metrics""",
    "support": """GET /api/acts, GET /api/doctor, GET /api/flows/{name}/held, GET /api/topics,
        GET /api/webhooks, GET /api/webhooks/{name}, POST /sign-out,
        GET /, GET /flows, GET /flows/{name}, GET /webhooks, GET /webhooks/{name}, GET /topics,
        GET /topics/{name}, GET /runs, GET /runs/{run_id}, GET /triggers,
        GET /triggers/{trigger_id}, GET /search, GET /acts""",
    "viewer": """GET /api/failures, GET /api/flows/{name}/state,
        GET /api/triggers/{trigger_id}/request,
        GET /api/triggers/{trigger_id}/payload, GET /triggers/{trigger_id}/request, GET /failures,
        GET /triggers/{trigger_id}/log, GET /triggers/{trigger_id}/parts/{number}""",
    "operator": """POST /api/flows/{name}/runs, POST /api/flows/{name}/activate,
        POST /api/flows/{name}/deactivate, POST /api/runs/{run_id}/cancel,
        POST /api/triggers/{trigger_id}/retry, POST /api/triggers/retry,
        POST /api/triggers/replay, POST /api/triggers/discard""",
    "admin": """GET /api/project, POST /api/apply, POST /api/triggers/erase,
        POST /api/schedules/preview, POST /api/topics/{name}, POST /api/flows/{name}/backfill,
        POST /api/flows/{name}/token, POST /api/webhooks/{name}/token,
        PUT /api/flows/{name}, DELETE /api/flows/{name}, GET /api/flows/{name}/schedule,
        PUT /api/flows/{name}/schedule, DELETE /api/flows/{name}/schedule,
        PUT /api/flows/{name}/state, DELETE /api/flows/{name}/state""",
}
LEAST = {route: who for who, routes in FROM.items() for route in re.split(r",\s+", routes)}
MARK, DEFINED = "private-mark", "only-in-the-definition"
REMEMBER = '[{ python = "shop:remember" }]'


def toml(**changed):
    tokens = TOKENS | changed
    return f"""
[readers.reader]
token = "{tokens["reader"]}"
[users]
support = {{ token = "{tokens["support"]}", role = "viewer", payloads = false }}
viewer = {{ token = "{tokens["viewer"]}", role = "viewer" }}
operator = {{ token = "{tokens["operator"]}", role = "operator" }}
[webhooks.generated]
[topics.orders_seen]
""" + "".join(
        [
            flow("orders", steps=REMEMBER, webhook='key = "json:mark"\nlabels.m = "json:mark"'),
            flow("stops", f'variables.v.default = "{DEFINED}"', steps=REMEMBER),
            url_flow("called").replace('id = "called"', f'id = "{DEFINED}"'),
        ]
    )


@pytest.fixture(scope="module")
def stack(module_project):
    return with_shop_steps(module_project(toml())).up()


def call(stack, who, method, path, **options):
    headers = {"Authorization": f"Bearer {TOKENS[who]}"} if who in TOKENS else {}
    return stack.http.request(method, path, headers=headers, **options)


def test_the_table_has_every_route():
    routes = {
        f"{method} {re.sub(r':[a-z]+}', '}', route.path)}"
        for route in app.create(mock.Mock()).routes
        for method in route.methods - {"OPTIONS"}
    }
    # Litestar adds addresses of its own below the document.
    assert {r for r in routes if not r.startswith("GET /api/openapi.json/")} == set(LEAST)


@pytest.mark.parametrize("who", ["nobody", *ORDER])
def test_each_route_is_open_to_exactly_its_roles(stack, who):
    wrong = {}
    for route, least in LEAST.items():
        method, template = route.split()
        # Nothing has this name, and no event this type, so no request has an effect.
        path = re.sub(r"\{\w+\}", "nothing", template.replace("{number}", "0")) + "?type=Nothing"
        # Without a body, since the gateway may reset a connection whose body it has not read.
        status = call(stack, who, method, path).status_code
        may = least == "anyone" or (who in ORDER and ORDER.index(who) >= ORDER.index(least))
        refusals = (403,) if who in ORDER else (401, 303)
        if least != "anyone" and ((status in refusals) == may or status >= 500):
            wrong[route] = status
    assert wrong == {}


def test_no_answer_shows_a_user_more_than_the_role_allows(stack):
    failed = [stack.send(name, {"mark": MARK, "fail": "refused"}) for name in ("orders", "stops")]
    runs = [stack.settled(one)["runs"][0]["runId"] for one in failed]
    until(lambda: not stack.get("flows/stops")["active"])
    generated = stack.get("webhooks/generated")["url"].rpartition("/")[2]
    names = ["orders", "stops", "called", "generated", "orders_seen"]
    values = {"{name}": names, "{trigger_id}": failed, "{run_id}": runs}
    paths = set()
    for template in (r[4:] for r in LEAST if r.startswith("GET") and r != "GET /api/events"):
        hole = next((hole for hole in values if hole in template), "{none}")
        paths.update(
            template.replace(hole, value).replace("{number}", "0")
            for value in values.get(hole, [""])
        )
    for who, hidden in {
        "support": (MARK, DEFINED, generated),
        "operator": (DEFINED, generated),
    }.items():
        answers = {path: call(stack, who, "GET", path) for path in paths}
        assert [path for path, answer in answers.items() if answer.status_code >= 500] == []
        assert [(p, text) for p, a in answers.items() for text in hidden if text in a.text] == []
        assert (MARK in answers[f"/api/triggers/{failed[0]}"].text) == (who == "operator")
    for query in (f"q={MARK}", f"label=m:{MARK}"):
        assert call(stack, "support", "GET", f"/api/triggers?{query}").status_code == 403
    assert call(stack, "support", "GET", "/api/events?topic=orders_seen").status_code == 403


def test_each_act_says_by_whom(stack):
    held = stack.send("orders", {"mark": "acted", "fail": "refused"})
    stack.settled(held)
    stack.env["TIDEGATE_TOKEN"] = TOKENS["operator"]
    assert "this needs the admin token" in stack.cli("erase", held, ok=False)
    del stack.env["TIDEGATE_TOKEN"]
    for path, body in [
        ("flows/called/deactivate", None),
        ("triggers/discard", {"ids": [held], "dryRun": True}),
        ("triggers/discard", {"ids": [held]}),
        ("flows/nothing/activate", None),
    ]:
        call(stack, "operator", "POST", f"/api/{path}", json=body)
    started = stack.post("flows/called/runs")["triggerId"]
    latest = [(a["by"], a["action"], a["flow"], a["triggerId"]) for a in stack.get("acts")["items"]]
    assert latest[:3] == [
        ("admin", "run", "called", started),
        ("operator", "discard", "orders", held),
        ("operator", "deactivate", "called", None),
    ]
    assert "Discard by operator" in stack.messages(held)
    assert len(json.loads(stack.cli("acts", "--by", "operator", "--json"))["items"]) == 2


def test_a_session_ends_on_every_gateway_when_its_user_or_token_changes(stack):
    other, cookies = stack.second_gateway(), {}
    for who in ORDER[:-1]:
        reply = httpx.post(f"{stack.url}/sign-in", data={"token": TOKENS[who]}, trust_env=False)
        cookies[who] = reply.headers.get("set-cookie", "").partition(";")[0]

    def signed_in():
        asked = {
            who: other.http.get("/api/flows", headers={"Cookie": one})
            for who, one in cookies.items()
        }
        return {who for who, reply in asked.items() if reply.is_success}

    assert signed_in() == {"support", "viewer", "operator"}
    cookies["forged"] = cookies["viewer"].replace(".viewer.", ".operator.")
    stack.apply(toml(viewer="another-long-token").replace("support = ", "# "))
    until(lambda: signed_in() == {"operator"})
