"""`tidegate send`, `tidegate try`, and the webhook options, against one installation."""

import json
from typing import get_args

import pytest

from tests.harness.stack import DESCRIBE, flow
from tests.harness.waiting import until
from tidegate.project.definitions import Scheme

SECRET = "c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"
MORE = {
    "hmac": ', header = "X-Sig", prefix = "v=", algorithm = "sha1"',
    "meta": ', verify_token = "v"',
}
MORE["twilio"] = ', url = "https://hooks.example.com/sms"'
SHOP = "https://shop.example.com"
CODE = """
import os

def count(ctx):
    ctx.state["n"] = ctx.state.get("n", 0) + 1
    return [ctx.state["n"], ctx.trigger.headers.get("x-shop"), os.environ.get("IN_ENVIRONMENT")]
"""
TOML = (
    '[variables]\nsecret = { type = "secret", env = "SIGNING" }\nerp = { env = "ERP" }\n'
    'other = { type = "secret", env = "IN_ENVIRONMENT" }\n'
    + "".join(
        f'[webhooks.{s}]\nverify = {{ scheme = "{s}", secret = "${{secret}}"{MORE.get(s, "")} }}\n'
        + ('methods = ["POST"]\npath = "meta"\n' if s == "meta" else "")
        for s in get_args(Scheme)
    )
    + '[webhooks.guarded]\npath = "guarded"\ntoken = "pass:word"\nmethods = ["put"]\n'
    'cors = ["HTTPS://Shop.example.com:443/"]\n'
    + flow("described", steps=DESCRIBE)
    + flow("failing", steps='[{ command = ["false"] }]')
    + flow(
        "counted",
        'result = "${steps.n}"',
        steps='[{ name = "n", python = "own:count" }]',
        webhook='key = ["header:X-Shop", "json:customer"]\ndedupe = ["header:X-Shop", "json:id"]',
    )
    + flow(
        "waiter",
        'result = "${steps.w.json.id}"',
        steps='[{ name = "w", wait_for = { webhook = "counted", key = ["w", "9"], '
        'timeout = "1h" } }]',
    )
    + flow(
        "effects",
        steps='[{ http = { url = "${erp}/x", headers = { X-Key = "${secret}" } } }, '
        '{ flow = "child", variables = { n = 1.10 }, wait = true }, { emit = { topic = "t" } }]',
    )
    + '[flows.child]\nvariables.n = { type = "number" }\nsteps = [{ command = ["echo", "${n}"] }]\n'
    "[topics.t]\n"
)


@pytest.fixture(scope="module")
def stack(module_project, partner):
    made = module_project(TOML, {"IN_ENVIRONMENT": "hidden-from-steps"})
    (made.folder / "own.py").write_text(CODE)
    (made.folder / "staging.env").write_text(f"SIGNING={SECRET}\nERP={partner.url}\n")
    return made.up("--env-file", "staging.env")


@pytest.mark.parametrize("scheme", get_args(Scheme))
def test_send_signs_by_each_scheme(stack, scheme):
    body = "Body=Gr%C3%BC%C3%9Fe&From=1\n" if scheme == "twilio" else '{"value": [{"a": 1}]}'
    said = json.loads(stack.cli("send", scheme, "-", "--json", "--query", "a=b c", typed=body))
    assert stack.get(f"triggers/{said['triggerId']}")["webhook"] == scheme


def test_send_finds_a_literal_token_and_an_allowed_method(stack):
    assert "QUEUED" in stack.cli("send", "guarded")
    assert "401: the token is wrong" in stack.cli(
        "send", "guarded", "-H", "Authorization: Bearer x", ok=False
    )
    assert 'did you mean "guarded"' in stack.cli("send", "garded", ok=False)


def test_send_waits_for_the_outcome_but_not_for_a_person(stack):
    (stack.folder / "order.xml").write_bytes(b"<a>\xf6</a>\r\n")
    done = json.loads(stack.cli("send", "described", "order.xml", "--wait", "--json"))
    assert (done["status"], done["contentType"]) == ("SUCCESS", "text/xml")
    assert stack.admin("GET", f"triggers/{done['id']}/payload").content == b"<a>\xf6</a>\r\n"
    assert "exited with code 1" in stack.cli("send", "failing", "--wait", ok=False)


def test_a_webhook_takes_its_methods_and_a_basic_password(stack):
    refused = stack.http.post("/hooks/guarded", auth=("anyone", "pass:word"))
    assert (refused.status_code, refused.headers["allow"]) == (405, "PUT, HEAD, OPTIONS")
    asked = stack.http.put("/hooks/guarded", auth=("pass:word", "wrong"))
    assert asked.status_code == 401 and asked.headers["www-authenticate"].startswith("Basic")
    taken = stack.http.put("/hooks/guarded", auth=("anyone", "pass:word")).json()["triggerId"]
    assert "authorization" not in dict(stack.get(f"triggers/{taken}/request")["headers"])
    handshake = "hub.mode=subscribe&hub.verify_token=v&hub.challenge=7"
    assert stack.http.get(f"/hooks/meta?{handshake}").text == "7"


def test_a_listed_origin_may_read_replies_and_refusals(stack):
    asking = {"Origin": SHOP, "Access-Control-Request-Headers": "authorization"}
    preflight = stack.http.options("/hooks/guarded", headers=asking).headers
    allowed = [
        preflight[f"access-control-allow-{what}"] for what in ("origin", "methods", "headers")
    ]
    assert allowed == [SHOP, "PUT", "authorization"]
    for token, status in (("pass:word", 200), ("wrong", 401)):
        reply = stack.http.put("/hooks/guarded", params={"t": token}, headers={"Origin": SHOP})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, SHOP)
    other = stack.http.options("/hooks/guarded", headers={"Origin": f"{SHOP}.evil.test"})
    assert "access-control-allow-origin" not in other.headers


def test_a_list_of_selectors_makes_one_key(stack):
    def send(shop, **body):
        return stack.send("counted", body, headers={"X-Shop": shop})

    waiter, first = stack.send("waiter", {}), send("a", customer=1, id=1)
    assert send("a", customer=1, id=1) == first
    later = [send("b", customer=1, id=1), send("a", customer=1), send("a", customer=1)]
    assert [stack.settled(one)["result"][0] for one in (first, *later)] == [1, 1, 2, 3]
    assert stack.get("flows/counted/state", key='["a", 1]') == {"n": 3}
    assert stack.admin("GET", "flows/counted/state?key=a").status_code == 400
    send("w", customer=9, id=77)
    until(lambda: stack.get(f"triggers/{waiter}")["result"] == 77)


def test_try_takes_a_stored_trigger_and_its_state_and_stores_nothing(stack):
    stored = stack.send("counted", {"customer": 5}, headers={"X-Shop": "t"})
    assert stack.settled(stored)["result"] == [1, "t", None]
    tried = json.loads(stack.cli("try", "counted", "--trigger", stored[:20], "--json"))
    assert tried["result"] == [2, "t", None]
    assert stack.get("flows/counted/state", key='["t", "5"]') == {"n": 1}


def test_try_touches_other_systems_only_with_send(stack, partner):
    def touched():
        listed = [
            stack.get("triggers", **one)["items"] for one in ({"flow": "child"}, {"topic": "t"})
        ]
        return [len(partner.requests), *map(len, listed)]

    command = ("try", "effects", "--body", "-", "--env-file", "staging.env")
    said = stack.cli(*command, typed='{"a": 1}')
    assert "X-Key: ***" in said and SECRET not in said
    assert 'Would start "child"' in said and 'Would emit to "t": {"a":1}' in said
    told = json.loads(stack.cli(*command, "--json", "--set", 'secret=a"b\\c', typed="{}"))
    assert told["requests"][0]["headers"]["X-Key"] == "***"
    assert touched() == [0, 0, 0]
    stack.cli(*command, "--send", typed='{"a": 1}')
    until(lambda: touched() == [1, 1, 1])
    assert partner.requests[0].headers["X-Key"] == SECRET


def test_try_imports_as_a_worker_does_and_stops_at_a_breakpoint(project):
    made = project('[flows.f]\nsteps = [{ python = "own:step" }]')
    (made.folder / "httpx.py").write_text("MINE = 41")
    (made.folder / "own.py").write_text("import httpx\ndef step(ctx):\n    breakpoint()\n    pass")
    assert "(Pdb) 42" in made.cli("try", "f", typed="p httpx.MINE + 1\nc\n")
    assert not made.data.exists()


def test_backup_saves_the_running_installation_and_not_an_old_data_folder(project):
    made = project(flow("f"))
    (made.data / "broker").mkdir(parents=True)
    made.up("--data", made.folder / "elsewhere").send("f")
    assert "Triggers: 1." in made.cli("backup", "log.zip")
