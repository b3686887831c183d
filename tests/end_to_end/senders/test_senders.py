"""At the door: signatures, handshakes, repeats, rate limits and the flow's own reply."""

import base64
import gzip
import hmac
import json
import os
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from slack_sdk.signature import SignatureVerifier
from twilio.request_validator import RequestValidator

from tests.harness import ROOT
from tests.harness.brokers import stored_events
from tests.harness.receiver import receiver
from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate.project import selectors

SECRET = "new-secret-1234"
SITE = "acme-production.example"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
SMS_URL = "https://example.com/hooks/sms"
SCHEMES = ("github", "slack", "zoom", "graph", "gitlab", "woocommerce", "twilio")
RESPOND = """[
  { respond = { status = 202, headers = { X-Name = "${name}" }, body = { hello = "${name}" } } },
  { python = "scripted:step" },
]"""
NAME = 'mapping.name = "parameter:name"\nvariables.name.default = "you"'
TOML = "".join(
    [
        '[variables]\nnew = { type = "secret", env = "NEW" }\n',
        'old = { type = "secret", env = "OLD" }\n',
        'tenant = { type = "secret", env = "TENANT" }\n',
        *(
            flow(s, webhook=f'verify = {{ scheme = "{s}", secret = ["${{new}}", "${{old}}"] }}')
            for s in SCHEMES
        ),
        flow(
            "meta", webhook='verify = { scheme = "meta", secret = "${new}", verify_token = "hi" }'
        ),
        flow("deduped", webhook='dedupe = "json:id"'),
        flow(
            "sms",
            webhook=f'verify = {{ scheme = "twilio", secret = "${{new}}", url = "{SMS_URL}" }}',
        ),
        flow("asked_once", webhook='reply = "flow"\ndedupe = "json:id"'),
        flow(
            "by_site",
            f'when = {{ "header:X-Site" = "{SITE}", "parameter:site" = ["a", "{SITE}"] }}',
            webhook='dedupe = "header:X-Id"',
        ),
        flow("limited", webhook="rate_limit = 10"),
        flow("replies", webhook='reply = "flow"'),
        flow("templated", NAME, steps=RESPOND, webhook='reply = "flow"'),
        flow("early", NAME, "auto_commit = true", steps=RESPOND, webhook='reply = "flow"'),
        flow(
            "late", webhook='reply = "flow"\nreply_timeout = "300ms"\ntimeout_reply.body = "later"'
        ),
    ]
)


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project(
        TOML, {"NEW": SECRET, "OLD": "old-secret-1234", "TENANT": "acme-production"}
    ).up()
    stack.other = stack.second_gateway()
    return stack


def stored(stack):
    return stored_events(stack.nats, "TIDEGATE_TRIGGERS")


def github(body, secret=SECRET, **more):
    digest = hmac.new(secret.encode(), body, "sha256").hexdigest()
    return {"content": body, "headers": {"X-Hub-Signature-256": f"sha256={digest}", **more}}


def slack(body, names=("X-Slack-Signature", "X-Slack-Request-Timestamp"), age=0):
    now = str(int(time.time()) - age)
    signature = SignatureVerifier(SECRET).generate_signature(timestamp=now, body=body)
    return {"content": body, "headers": dict(zip(names, (signature, now), strict=True))}


def test_either_secret_is_accepted_for_small_large_and_compressed_bodies(stack):
    packed = gzip.compress(b"{}")
    for options in (
        github(b"{}"),
        github(b"{}" + b" " * 200_000, "old-secret-1234"),
        github(packed, **{"Content-Encoding": "gzip"}),
        github(b"{}", **{"Content-Encoding": "gzip"}) | {"content": packed},
    ):
        assert stack.settled(stack.send("github", **options))["status"] == "SUCCESS"


def test_a_bad_signature_stores_nothing_and_shows_on_every_gateway(stack):
    before = len(stored(stack))
    for hook, options in [
        ("github", {"content": b"{}"}),
        ("github", github(b" " * 200_000, "forged")),
        ("slack", slack("{}", age=400)),
        ("gitlab", {"headers": {"X-Gitlab-Token": "forged"}}),
        ("woocommerce", {"content": b"webhook_id=1&order=2"}),
        ("graph", {"json": {"value": []}}),
    ]:
        assert stack.other.http.post(f"/hooks/{hook}", **options).status_code == 401
    assert "--public-url" in stack.http.post("/hooks/twilio").json()["detail"]
    assert len(stored(stack)) == before
    refusals = until(lambda: stack.get("webhooks/slack")["refusals"])
    assert "300 s" in refusals[0]["reason"]


def test_handshakes_are_answered_and_start_nothing(stack):
    before, post = len(stored(stack)), stack.http.post
    challenge = json.dumps({"type": "url_verification", "challenge": "<b>abc"})
    meta = "/hooks/meta?hub.mode=subscribe&hub.challenge=<b>abc&hub.verify_token="
    for reply in (
        post("/hooks/slack", **slack(challenge)),
        post("/hooks/graph?validationToken=%3Cb%3Eabc"),
        stack.http.get(meta + "hi"),
    ):
        assert (reply.text, reply.headers["Content-Type"]) == (
            "<b>abc",
            "text/plain; charset=utf-8",
        )
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert post("/hooks/woocommerce", content=b"webhook_id=12").status_code == 200

    for reply in (
        post("/hooks/slack", content="ssl_check=1&token=abc", headers=FORM),
        post("/hooks/slack", content="token=abc&ssl_check=1", headers=FORM),
        stack.http.get("/hooks/slack?ssl_check=1&token=abc"),
    ):
        assert (reply.status_code, reply.text) == (200, "")
        assert "Tidegate-Trigger-Id" not in reply.headers
    assert post("/hooks/slack", content="text=ssl_check=1", headers=FORM).status_code == 401

    def zoom(token):
        body = json.dumps({"event": "endpoint.url_validation", "payload": {"plainToken": token}})
        return slack(body, ("x-zm-signature", "x-zm-request-timestamp"))

    signed = hmac.new(SECRET.encode(), b"abc", "sha256").hexdigest()
    assert post("/hooks/zoom", **zoom("abc")).json() == {
        "plainToken": "abc",
        "encryptedToken": signed,
    }
    assert post("/hooks/zoom", **zoom("v0:1:{}")).status_code == 400
    assert post("/hooks/zoom", content=zoom("abc")["content"]).status_code == 401
    assert post("/hooks/slack", content=challenge).status_code == 401
    assert stack.http.get(meta + "wrong").status_code == 401
    assert post("/hooks/graph?validationToken=" + "x" * 3000).status_code == 400
    assert len(stored(stack)) == before


def test_twilio_and_slack_get_replies_that_they_understand(stack):
    fields = {"Body": "Grüße", "From": "+15550100"}
    signed = {"X-Twilio-Signature": RequestValidator(SECRET).compute_signature(SMS_URL, fields)}
    sms = stack.http.post("/hooks/sms", data=fields, headers=signed)
    assert (sms.text, sms.headers["Content-Type"]) == ("<Response/>", "text/xml")
    replies = [sms]
    for form in ({"command": "/stock"}, {"payload": '{"type": "view_submission"}'}):
        options = slack(urlencode(form))
        options["headers"] |= FORM
        replies.append(stack.http.post("/hooks/slack", **options))
        assert (replies[-1].status_code, replies[-1].text) == (200, "")
    replies.append(stack.http.post("/hooks/slack", **slack('{"type": "event_callback"}')))
    assert replies[-1].json()["triggerId"] == replies[-1].headers["Tidegate-Trigger-Id"]
    named = [reply.headers["Tidegate-Trigger-Id"] for reply in replies]
    assert named == [event["data"]["triggerId"] for event in stored(stack)[-4:]]


@pytest.mark.parametrize(
    ("do", "codes", "status"), [("fail", [500, 500], "ERROR"), ("respond", [201, 200], "SUCCESS")]
)
def test_a_repeat_tells_how_the_first_delivery_ended(stack, do, codes, status):
    script = {"id": do, "do": do, "n": 1}
    first = stack.http.post("/hooks/asked_once", json=script)
    stack.settled(trigger := first.headers["Tidegate-Trigger-Id"])
    # A gateway that is behind answers 503, and has the sender try again.
    stack.other.settled(trigger)
    repeat = stack.other.http.post("/hooks/asked_once", json=script)
    assert [first.status_code, repeat.status_code] == codes
    assert repeat.json().items() >= {"triggerId": trigger, "status": status}.items()
    assert repeat.headers["Tidegate-Trigger-Id"] == trigger


def test_when_and_dedupe_see_a_value_that_is_left_out_because_of_a_secret(stack):
    def send(site, number):
        headers = {"X-Site": site, "X-Id": f"{site}/{number}"}
        return stack.send("by_site", params={"site": SITE}, headers=headers)

    assert stack.settled(first := send(SITE, 1))["status"] == "SUCCESS"
    assert send(SITE, 1) == first != send(SITE, 2)
    assert stack.settled(send(f"test.{SITE}", 1))["status"] == "SKIPPED"
    assert "acme-production" not in str(stored(stack))


def test_a_sender_cannot_vouch_for_a_value_that_it_did_not_send(stack):
    named = (selectors.parse("header:X-Site"), selectors.parse("parameter:site"))
    forged = [(selectors.WITHHELD, selectors.fingerprint(one, SITE)) for one in named]
    assert stack.settled(stack.send("by_site", headers=forged))["status"] == "SKIPPED"


def test_a_secret_that_a_sender_repeats_is_not_stored(stack):
    stack.send("gitlab", headers={"X-Gitlab-Token": SECRET})
    trigger = stack.send("graph", {"value": [{"clientState": SECRET, "resource": "r"}]})
    payload = stack.admin("GET", f"triggers/{trigger}/payload").json()
    assert payload == {"value": [{"clientState": "***", "resource": "r"}]}
    assert SECRET not in str(stored(stack))


def test_repeats_are_one_trigger_across_gateways_together_and_after_a_restart(stack):
    def deliver(call):
        gateway, key = call
        return key, gateway.http.post("/hooks/deduped", json={"id": key}).json()

    with ThreadPoolExecutor(40) as threads:
        replies = list(
            threads.map(deliver, [(g, n) for n in range(5) for g in [stack, stack.other] * 12])
        )
    ids = {key: reply["triggerId"] for key, reply in replies}
    assert len({reply["triggerId"] for _, reply in replies}) == 5
    assert sum("duplicate" not in reply for _, reply in replies) == 5
    keyless = {
        stack.send("deduped", body) for body in ({}, {}, {"id": None}, {"id": ""}, {"id": ""})
    }
    assert len(keyless) == 5

    os.kill(killed := stack.pid("nats-server"), signal.SIGKILL)
    until(lambda: stack.pid("nats-server") != killed)
    until(lambda: stack.ready() and stack.other.ready())
    until(lambda: stack.get("flows/deduped")["counts"]["SUCCESS"] == 10)
    assert deliver((stack, 3))[1] == {"triggerId": ids[3], "status": "SUCCESS", "duplicate": True}
    repeat = github(b"{}", **{"X-GitHub-Delivery": "3"})
    assert stack.send("github", **repeat) == stack.other.send("github", **repeat) != ids[3]


def test_the_rate_limit_is_shared_by_gateways(stack):
    began = int(time.time())
    with ThreadPoolExecutor(8) as threads:
        replies = list(
            threads.map(lambda g: g.http.post("/hooks/limited"), [stack, stack.other] * 60)
        )
    codes = Counter(reply.status_code for reply in replies)
    assert set(codes) == {200, 429}
    assert 10 <= codes[200] <= 10 * (int(time.time()) - began + 1)
    assert {r.headers["Retry-After"] for r in replies if r.status_code == 429} == {"1"}
    until(lambda: stack.http.post("/hooks/limited").is_success)


def test_the_flow_replies_through_any_gateway_after_commit(stack):
    for n, gateway in enumerate([stack, stack.other] * 3):
        reply = gateway.http.post("/hooks/replies", json={"do": "respond", "n": n})
        assert (reply.status_code, reply.json()) == (201, {"n": n})
        assert len(stack.journal("commit", flow="replies")) == n + 1
    assert stack.http.post("/hooks/replies", json={}).json()["status"] == "QUEUED"
    reply = stack.http.post('/hooks/templated?name=a"b')
    assert (reply.status_code, reply.json(), reply.headers["X-Name"]) == (
        202,
        {"hello": 'a"b'},
        'a"b',
    )
    assert stack.http.post("/hooks/templated?name=a%0D%0AX-Evil:1").status_code == 500


def test_a_failed_cycle_answers_500_without_the_exception_and_is_parked(stack):
    reply = stack.http.post("/hooks/templated", json={"do": "fail", "text": "table users"})
    trigger = reply.json()["triggerId"]
    failed = {"triggerId": trigger, "status": "ERROR", "error": "step 2 (scripted:step) failed"}
    assert (reply.status_code, reply.json()) == (500, failed)
    assert stack.settled(trigger)["runs"][0]["parked"]
    assert stack.http.post("/hooks/templated").status_code == 202
    assert stack.http.post("/hooks/early", json={"do": "fail"}).status_code == 202


def test_a_slow_or_inactive_flow_gives_the_timeout_reply(stack):
    assert stack.http.post("/hooks/late", json={"sleep": 2}).text == "later"
    stack.post("flows/replies/deactivate")
    reply = stack.http.post("/hooks/replies", json={"do": "respond"}, timeout=10)
    assert (reply.status_code, reply.json()["status"]) == (200, "QUEUED")


def example(project, name, env):
    stack = project(env=env)
    shutil.copytree(ROOT / "examples" / name, stack.folder, dirs_exist_ok=True)
    return stack


def test_the_slack_and_github_examples(project):
    stack = example(project, "slack_command", {"SLACK_SIGNING_SECRET": SECRET}).up()
    stack.settled(stack.post("flows/stock/runs")["triggerId"])
    options = slack("command=%2Fstock&text=a-1")
    options["headers"]["Content-Type"] = "application/x-www-form-urlencoded"
    assert stack.http.post("/hooks/slack", **options).json() == {"text": "A-1: 12 in stock"}

    stack = example(project, "github_deploy", {"GITHUB_WEBHOOK_SECRET": SECRET}).up()
    main, other = (
        stack.send(
            "github",
            **github(
                json.dumps({"ref": f"refs/heads/{ref}", "after": "abc", "deleted": False}).encode(),
                **{"X-GitHub-Event": "push"},
            ),
        )
        for ref in ("main", "other")
    )
    assert "Deploying abc" in stack.messages(main)
    assert stack.settled(other)["status"] == "SKIPPED"

    def as_form(event, payload):
        body = urlencode({"payload": payload}).encode()
        return stack.send("github", **github(body, **FORM, **{"X-GitHub-Event": event}))

    assert stack.settled(as_form("ping", '{"zen": "Keep it simple."}'))["status"] == "SKIPPED"
    push = '{"ref":"refs/heads/main","deleted":false,"after":"abc123"}'
    assert "Deploying abc123" in stack.messages(as_form("push", push))
    assert "payload is not JSON" in stack.settled(as_form("push", push[:-1]))["lastError"]


def test_the_shopify_example_survives_an_outage_with_nothing_lost_doubled_or_reordered(project):
    stack = example(project, "shopify_to_erp", {"SHOPIFY_SECRET": SECRET, "ERP_KEY": "erp-key-123"})

    def order(n):
        body = json.dumps({"id": n, "customer": {"id": n % 5}, "line_items": []}).encode()
        signature = base64.b64encode(hmac.digest(SECRET.encode(), body, "sha256"))
        headers = {"X-Shopify-Hmac-SHA256": signature, "X-Shopify-Webhook-Id": str(n)}
        return stack.send(
            "shopify", content=body, headers=headers | {"X-Shopify-Topic": "orders/create"}
        )

    def answer(request):
        request.status = request.server.status
        return request.status, {}, b'{"id": "C-1", "number": "SO-1"}'

    with receiver(answer) as erp:
        erp.status = 503
        stack.write(
            (stack.folder / "tidegate.toml").read_text().replace("http://127.0.0.1:9090", erp.url)
        )
        stack.up()
        ids = [order(n // 2) for n in range(60)]
        until(lambda: stack.get(f"triggers/{ids[0]}")["runs"][0]["attempts"] >= 2)
        erp.status = 200
        assert {stack.settled(trigger)["status"] for trigger in ids} == {"SUCCESS"}
        booked = (r for r in erp.requests if r.status == 200 and r.path == "/orders")
        taken = [json.loads(request.body)["reference"] for request in booked]
        for customer in range(5):
            assert [n for n in taken if n % 5 == customer] == list(range(customer, 30, 5))

        erp.status = 422
        assert stack.settled(rejected := order(99))["runs"][0]["attempts"] == 1
        alarm = until(lambda: stack.get("triggers", flow="raise_alarm")["items"])[0]
        assert rejected in stack.messages(alarm["id"])[2]
