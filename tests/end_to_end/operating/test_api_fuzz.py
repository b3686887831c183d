"""Input generated from the OpenAPI document never gets a 5xx."""

import contextlib
import os
import random
import re

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from tests.harness.brokers import new_broker
from tests.harness.stack import ADMIN_TOKEN, flow, url_flow

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "5"))
PROJECT = (
    flow("good")
    + flow("bad", 'on_error = "park"')
    + flow("keyed", webhook='key = "json:do"')
    + url_flow("timed", 'schedule = { every = "1h" }', 'variables = { n = { type = "number" } }')
)
REDEFINING = ("POST /api/apply", "PUT /api/flows/{name}", "DELETE /api/flows/{name}")
TIMES = [
    "2024-03-31T02:30:00",
    "1970-01-01",
    "0001-01-01T00:00:00+23:59",
    "9999-12-31T00:00:00",
    "9999-12-31T23:59:59-23:59",
]
SCHEDULES = [
    {"every": "1h"},
    {"every": "999999999999d"},
    {"times": "lastdayofmonth=23:59"},
    {"cron": "0 0 30 2 *"},
    {"cron": "* * * * *", "timezone": "Pacific/Apia", "skipHours": list(range(24))},
    {"every": "1h", "timezone": "../UTC"},
    *({"every": "1d", "nextRun": time} for time in TIMES),
]
FLOW = {
    "steps": [
        {"command": ["true", "${n}"]},
        {"http": {"url": "http://127.0.0.1/", "headers": {"A": "b"}, "allowHosts": ["127.0.0.1"]}},
        {"respond": {"status": 200, "body": {"n": "${n}"}}},
    ],
    "variables": {"n": {"type": "number", "default": 1}},
    "urlTrigger": {"id": "new", "token": "token-0123456789", "maxBody": "1MiB", "methods": ["GET"]},
    "schedule": {"cron": "0 3 * * *", "timezone": "UTC", "skipDays": ["sunday"]},
    "initialLastRuntime": TIMES[0],
    "retry": {"for": "1h"},
    "maxRuntime": "1m",
    "throttle": "1/s",
}
VALID = {
    "PUT /api/flows/{name}": FLOW,
    "PUT /api/flows/{name}/schedule": {"every": "1h", "skipHours": [1], "nextRun": TIMES[0]},
    "POST /api/schedules/preview": {"cron": "0 3 * * *", "after": TIMES[0], "count": 3},
    "POST /api/flows/{name}/backfill": {"from": TIMES[0], "to": "2024-03-31T05:00:00"},
    "POST /api/flows/{name}/runs": {"variables": {"n": 1}, "at": TIMES[0], "setLastRuntime": True},
    "POST /api/triggers/replay": {"flow": "good", "status": "SUCCESS", "since": TIMES[0]},
    "POST /api/triggers/discard": {"ids": ["unknown"], "dryRun": True},
    "POST /api/apply": {
        "timezone": "UTC",
        "variables": {"key": {"type": "secret", "file": "scripted.py"}},
        "webhooks": {"new": {"path": "new", "token": "${key}", "key": "json:id", "lanes": 2}},
        "flows": {"new": {"webhook": "new", "steps": [{"python": "a:b"}], "when": {"json:a": 1}}},
        "readers": {"new": {"token": "reader-0123456789", "flows": ["new"]}},
        "policies": {"payloadRetention": "1d"},
    },
}
ODD = ["", "\0", "\u00b2", "${", "http://[", "9" * 5000, "9" * 400 + "s", 10**30, 1e308, None, [[]]]


@pytest.fixture(scope="module")
def stack(module_project, tmp_path_factory):
    with contextlib.closing(new_broker(tmp_path_factory.mktemp("broker"))) as broker:
        stack = module_project(PROJECT)
        runner = stack.serve_all(broker)["runner"]
        stack.triggers = [stack.send("good", {}), stack.send("bad", {"do": "permanent"})]
        stack.triggers.append(stack.send("keyed", {"do": "permanent"}))
        stack.runs = [stack.settled(one)["runs"][0]["runId"] for one in stack.triggers]
        # Only a runner executes steps. Without one, no generated command or address is used.
        runner.terminate()
        runner.wait(30)
        stack.triggers.append(stack.send("good", {}))
        stack.project = stack.get("project")
        yield stack


def restore(stack):
    stack.post("apply?force=true&discardWaiting=true", json=stack.project)
    # An unchanged file undoes no edit.
    for name, definition in stack.project["flows"].items():
        reply = stack.admin("PUT", f"flows/{name}?force=true&discardWaiting=true", json=definition)
        assert reply.status_code == 200, reply.text


def real_values(stack):
    """What random text never hits, by the name of the parameter or field."""
    names = ["good", "bad", "keyed", "timed"]
    return {
        **dict.fromkeys(("name", "flow", "webhook"), names),
        **dict.fromkeys(("since", "until", "from", "to", "at", "after", "nextRun"), TIMES),
        "trigger_id": stack.triggers,
        "run_id": stack.runs,
        "ids": [stack.triggers, stack.triggers[1:2]],
        "steps": [[{"python": "scripted:step"}]],
        "schedule": SCHEDULES,
        "every": ["1s", "1h", "0s", "999999999999d"],
    }


def server_errors(stack, operation, mode, examples):
    real, replies, chance = real_values(stack), [], random.Random(operation.label)
    valid = VALID.get(operation.label)

    @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=HealthCheck)
    @given(operation.as_strategy(generation_mode=mode))
    def send(case):
        # A body that is generated whole rarely passes the first check.
        if valid and isinstance(case.body, dict) and chance.random() < 0.7:
            one = chance.sample(sorted(case.body), min(len(case.body), 1))
            case.body = valid | {key: case.body[key] for key in one}
        for part in (case.path_parameters, case.query, case.body):
            for key in sorted(real.keys() & part.keys()) if isinstance(part, dict) else ():
                if chance.random() < (0.3 if part is case.body else 0.8):
                    part[key] = chance.choice(real[key])
        if case.query and "wait" in case.query:
            # A trigger that no runner takes would hold the answer for a minute.
            case.path_parameters["trigger_id"] = stack.triggers[0]
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        replies.append(
            case.call(session=session, headers=headers, allow_redirects=False, timeout=30)
        )

    with requests.Session() as session:
        send()
    assert replies
    return [
        f"{r.status_code} {r.request.method} {r.request.url} {r.request.body!r:.500}"
        for r in replies
        # Only a runner reads and changes state, and there is none here.
        if r.status_code >= 500 and not (r.status_code == 503 and "no runner is running" in r.text)
    ]


@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
def test_generated_requests_get_no_server_error(stack, mode, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    document = stack.get("openapi.json")
    # The stream never ends.
    del document["paths"]["/api/events"]
    # Otherwise half of the wrong requests would only lack the token.
    for methods in document["paths"].values():
        for described in methods.values():
            described.pop("security", None)
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=stack.url)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 25
    # Last, because the stored triggers go with their flows.
    operations.sort(key=lambda operation: operation.label in REDEFINING)
    errors = []
    for operation in operations:
        if operation.query or operation.body:
            errors += server_errors(stack, operation, mode, EXAMPLES)
        elif mode is GenerationMode.POSITIVE:
            # Any text is a valid path parameter, so no request is wrong.
            examples = EXAMPLES if operation.path_parameters else 1
            errors += server_errors(stack, operation, mode, examples)
        if operation.method.upper() != "GET":
            restore(stack)
    assert errors == []
    assert not re.search("request_failed|Traceback", stack.output())


def test_times_and_schedules_at_the_limits_get_no_server_error(stack):
    requests = [("PUT", "flows/timed/schedule", schedule) for schedule in SCHEDULES[::-1]]
    for time in TIMES:
        requests += [
            ("POST", "flows/timed/runs", {"at": time}),
            *(("POST", "flows/timed/backfill", {"from": time, "to": to}) for to in TIMES),
            ("GET", f"triggers?since={time}&until={time}", None),
            ("POST", "triggers/discard", {"flow": "good", "since": time, "until": time}),
            ("POST", "triggers/replay", {"flow": "good", "since": time, "until": time}),
            *(("POST", "schedules/preview", s | {"after": time}) for s in SCHEDULES),
        ]
    statuses = {(m, p, str(b)): stack.admin(m, p, json=b).status_code for m, p, b in requests}
    assert [request for request, status in statuses.items() if status >= 500] == []
    assert {200, 202, 400} <= set(statuses.values())


def spoiled(value):
    """Copies with one odd value each."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: odd} for odd in spoiled(inner))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], odd, *value[at + 1 :]] for odd in spoiled(inner))
    else:
        yield from ODD


@pytest.mark.parametrize("label", VALID)
def test_one_odd_value_in_a_valid_body_gets_no_server_error(stack, label):
    method, path = label.format(name="timed").split(" /api/")
    path += "?force=true&discardWaiting=true"
    restore(stack)
    reply = stack.admin(method, path, json=VALID[label])
    assert reply.is_success or "unknown" in reply.text, reply.text
    replies = [(body, stack.admin(method, path, json=body)) for body in spoiled(VALID[label])]
    assert [body for body, reply in replies if reply.status_code >= 500] == []
    assert "service_failed" not in stack.output()


def test_odd_paths_and_queries_get_no_server_error(stack):
    routes = [f"triggers?{key}=" for key in ("flow", "webhook", "since", "cursor", "limit")]
    routes += ["runs?flow=", "flows?cursor=", f"triggers/{stack.triggers[0]}?wait="]
    routes += [f"{kind}/" for kind in ("flows", "webhooks", "triggers", "runs")]
    values = ["%00", "%ff", "%ed%a0%80", "%c2%b2", "nan", "inf", "-1", "9" * 5000, "*.%3E", "%20"]
    replies = [stack.admin("GET", route + value) for route in routes for value in values]
    assert [str(reply.url) for reply in replies if reply.status_code >= 500] == []
