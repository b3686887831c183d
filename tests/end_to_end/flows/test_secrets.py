"""Promise 7, with command and HTTP steps on real processes."""

import json

import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until

SECRETS = {"HOOK": "hook-4f9a1c77", "ERP": 'erp "pass"/wörd', "OTHER": "other-91be0d23"}
FILED, LITERAL, COOKIE = "filed-5c3e88aa", "literal-77aa01bc", "cookie-0b1d2e3f"
LEAKY = """
import logging, os

def leak(ctx):
    print(ctx.variables, open("filed.txt").read(), dict(os.environ))
    logging.error("%r", ctx.variables["erp"])
    print("x" * 16380 + ctx.variables["erp"])
    raise ValueError(ctx.variables["erp"])
"""


@pytest.fixture(scope="module")
def stack(module_project, partner):
    toml = f"""
        [variables]
        hook = {{ type = "secret", env = "HOOK" }}
        erp = {{ type = "secret", env = "ERP" }}
        other = {{ type = "secret", env = "OTHER" }}
        unset = {{ type = "secret", env = "NOT_SET_ANYWHERE" }}
        filed = {{ type = "secret", file = "filed.txt" }}
        region = {{ default = "eu" }}
        limit = {{ type = "number", default = 5 }}
        [webhooks.secret]
        path = "secret"
        token = "${{hook}}"
        [webhooks.literal]
        path = "literal"
        token = "{LITERAL}"
        [webhooks.filed]
        path = "filed"
        token = "${{filed}}"
        [flows.sees]
        webhook = "secret"
        steps = [{{ python = "scripted:describe" }}]
        [flows.sees.variables]
        region = {{ default = "us-${{region}}" }}
        bearer = {{ default = "Bearer ${{filed}}" }}
        nothing = {{}}
    """
    echo = """[{ command = ["sh", "-c", 'cat; echo; echo "$0"; env; exit 7', "${erp} $${x}"] }]"""
    http = f'{{ url = "{partner.url}/?key=${{erp}}", headers = {{ X-Key = "${{other}}" }} }}'
    toml += flow("leaks", 'secrets = ["erp"]', steps='[{ python = "leaky:leak" }]')
    toml += flow("command", steps=echo) + flow("http", steps=f"[{{ http = {http} }}]")
    toml += flow("unset", steps='[{ command = ["echo", "${unset}"] }]')
    toml += flow("required", "variables.shop = { required = true }")
    stack = module_project(toml, SECRETS)
    (stack.folder / "filed.txt").write_bytes(f"\ufeff{FILED}\r\n".encode())
    (stack.folder / "leaky.py").write_text(LEAKY)
    return stack.up()


def test_a_step_gets_its_own_variables_and_only_the_secrets_that_it_refers_to(stack):
    headers = {
        "Cookie": COOKIE,
        "X-Api-Key": COOKIE,
        "X-Original-URI": f"/hooks/secret?t={SECRETS['HOOK']}",
        "X-Copy": SECRETS["OTHER"],
        "X-Kept": "kept",
    }
    seen = stack.seen(stack.send(f"secret?a=1&t={SECRETS['HOOK']}&k={FILED}", headers=headers))
    expected = {"region": "us-eu", "limit": 5, "bearer": f"Bearer {FILED}", "nothing": None}
    assert seen["variables"] == expected
    assert seen["query"] == [["a", "1"]]
    assert [name for name, _ in seen["headers"] if name.startswith(("x-", "coo"))] == ["x-kept"]
    assert not [name for name in seen["environment"] if name in SECRETS or "TIDEGATE" in name]


def test_a_command_gets_the_body_its_arguments_and_its_variables(stack):
    trigger = stack.send("command", content=b"the body")
    messages = stack.messages(trigger)
    assert messages[2:4] == ["the body", "*** ${x}"]
    expected = {f"TIDEGATE_TRIGGER_ID={trigger}", "TIDEGATE_VAR_REGION=eu", "TIDEGATE_VAR_ERP=***"}
    assert expected <= set(messages)
    assert not [m for m in messages if m.startswith(("TIDEGATE_SETTINGS", "TIDEGATE_VAR_OTHER"))]
    assert stack.settled(trigger)["lastError"] == "step 1 (sh): exited with code 7"


def test_an_http_step_forwards_the_body_with_a_key_that_survives_a_retry(stack, partner):
    partner.status = 500
    trigger = stack.send("http", content=b"\xff\x00", headers={"Content-Type": "a/b"})
    assert stack.settled(trigger)["lastError"].endswith("/?key=*** answered 500")
    partner.status = 200
    stack.post("flows/http/activate")
    assert stack.settled(trigger)["status"] == "SUCCESS"
    first, second = partner.requests
    assert (second.body, second.headers["Content-Type"]) == (b"\xff\x00", "a/b")
    assert second.headers["X-Key"] == SECRETS["OTHER"]
    assert trigger in first.headers["Idempotency-Key"] == second.headers["Idempotency-Key"]


def test_a_missing_value_is_named(stack):
    assert "NOT_SET_ANYWHERE is not set" in stack.settled(stack.send("unset"))["lastError"]
    assert "shop: is required" in stack.settled(stack.send("required"))["lastError"]


def test_no_secret_is_in_the_log_the_projection_the_output_or_a_reply(stack):
    stack.send("literal", headers={"Authorization": f"Bearer {LITERAL}"})
    stack.send(f"literal?t={LITERAL}", headers={"Referer": f"http://shop/?t={LITERAL}"})
    stack.send("literal", params={"t": LITERAL, "copy": SECRETS["ERP"]})
    assert stack.settled(stack.send("leaks"))["lastError"].endswith("ValueError: ***")
    replies = [stack.get(route) for route in ("flows", "webhooks", "project", "triggers", "runs")]
    replies += [stack.get(f"runs/{run['id']}") for run in replies[-1]["items"]]
    for stream in ("TIDEGATE_DEFINITIONS", "TIDEGATE_TRIGGERS", "TIDEGATE_RUNS"):
        replies += stored_events(stack.nats, stream)
    files = [*stack.data.glob("projection/*"), *stack.data.glob("broker/store/**/*.blk")]
    everything = json.dumps(replies, default=str) + stack.output()
    everything += "".join(path.read_text("latin-1") for path in files)
    password = (stack.data / "broker" / "password").read_text().strip()
    assert len(files) > 3
    assert "***" in everything
    for secret in (
        SECRETS["HOOK"],
        SECRETS["OTHER"],
        FILED,
        LITERAL,
        COOKIE,
        ADMIN_TOKEN,
        password,
    ):
        assert secret not in everything
    for part in ('pass\\"/w', "pass%22", "xxerp "):
        assert part not in everything


def test_a_rotated_file_takes_effect_and_an_empty_one_admits_no_one(stack):
    def status(token):
        return stack.http.post("/hooks/filed", params={"t": token}).status_code

    assert status(FILED) == 200
    (stack.folder / "filed.txt").write_text("rotated-token")
    until(lambda: (status("rotated-token"), status(FILED)) == (200, 401))
    (stack.folder / "filed.txt").write_text("")
    until(lambda: status("") == 503)
