"""Manual runs, and flows that start flows."""

import json
import shutil

import pytest

from tests.harness import ROOT
from tests.harness.stack import DESCRIBE, flow
from tests.harness.waiting import until

TOML = f"""
timezone = "Europe/Berlin"
[flows.describe]
steps = {DESCRIBE}
[flows.describe.variables]
count = {{ type = "number", default = 1 }}
options = {{ type = "json" }}
at = {{ default = "stored" }}
sheet = {{ type = "file" }}
key = {{ type = "secret", env = "KEY" }}

[flows.fails]
steps = [{{ command = ["sh", "-c", "echo working; exit 1"] }}]

[flows.parent]
variables.sheet = {{ type = "file" }}
variables.n = {{ type = "number", default = 2.50 }}
steps = [
  {{ flow = "middle", wait = true, variables = {{ sheet = "${{sheet}}", n = "${{n}}" }} }},
  {{ python = "scripted:describe" }},
]
[flows.middle]
variables = {{ sheet.type = "file", n.type = "number" }}
[[flows.middle.steps]]
flow = "describe"
wait = true
variables = {{ sheet = "${{sheet}}", count = "${{n}}" }}

[flows.waits_for_failure]
steps = [{{ flow = "fails", wait = true }}]
[flows.does_not_wait]
steps = [{{ flow = "fails" }}, {{ python = "scripted:describe" }}]
[flows.rare]
steps = {DESCRIBE}
throttle = "1/1h"
[flows.waits_for_rare]
steps = [{{ flow = "rare", wait = true }}]
{flow("stopped")}
"""


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project(TOML, {"KEY": "key-12345678"})
    (stack.folder / "Größen 注文.csv").write_text("a;b" * 30_000)
    return stack.up("--workers", 1)


SHEET = {"name": "Größen 注文.csv", "content": "a;b" * 30_000}


def test_the_command_overrides_once_and_sets_the_times(stack):
    said = stack.cli(
        *(
            "run",
            "describe",
            "--set",
            "count=19.90",
            "--set",
            'options={"a": [1]}',
            "--set",
            "at=a=b",
        ),
        *(
            "--file",
            "sheet=Größen 注文.csv",
            "--at",
            "2026-07-01 12:00",
            "--set-last-runtime",
            "--json",
        ),
    )
    seen = stack.seen(json.loads(said)["triggerId"])
    expected = {"count": "19.90", "options": {"a": [1]}, "at": "a=b", "sheet": SHEET}
    assert seen["variables"] == expected | {"key": "key-12345678"}
    assert seen["props"]["prop_actualruntime"] == "2026-07-01 10:00:00+00:00"
    assert (seen["json"], seen["headers"]) == (None, [])

    seen = stack.seen(stack.post("flows/describe/runs")["triggerId"])
    assert (seen["variables"]["count"], seen["variables"]["sheet"]) == (1, None)
    assert seen["props"]["prop_lastruntime"] == "2026-07-01 10:00:00+00:00"


def test_the_api_takes_json_or_multipart(stack):
    body = {"variables": {"count": 5, "options": "text"}, "at": "2026-01-01T00:00:00Z"}
    reply = stack.admin("POST", "flows/describe/runs", json=body)
    assert reply.status_code == 202
    seen = stack.seen(reply.json()["triggerId"])["variables"]
    assert (seen["count"], seen["options"]) == (5, "text")
    form = {"data": {"count": "6", "variables": '{"at": "x"}'}, "files": {"sheet": ("a.txt", b"A")}}
    seen = stack.seen(stack.post("flows/describe/runs", **form)["triggerId"])["variables"]
    assert (seen["count"], seen["at"], seen["sheet"]["content"]) == (6, "x", "A")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            {"variables": {"cuont": 1}},
            'cuont: the flow has no such variable; did you mean "count"?',
        ),
        ({"variables": {"count": True}}, "count: must be a number"),
        ({"variables": {"key": "x"}}, "key: a secret cannot be overridden"),
        ({"variables": {"sheet": "/etc/hostname"}}, "sheet: must be an uploaded file"),
        ({"variables": []}, "variables must be a JSON object"),
        ({"variabels": {}}, 'did you mean "variables"?'),
        ({"at": "01.02.2026"}, "at: "),
        ({"setLastRuntime": "perhaps"}, "setLastRuntime: must be true or false"),
    ],
)
def test_a_bad_start_is_refused_by_name(stack, body, cause):
    reply = stack.admin("POST", "flows/describe/runs", json=body)
    assert (reply.status_code, cause in reply.json()["detail"]) == (400, True), reply.text


def test_wait_shows_the_log_and_a_failure_moves_no_last_run_time(stack):
    assert "is SUCCESS" in stack.cli("run", "describe", "--wait")
    said = stack.cli("run", "fails", "--wait", "--set-last-runtime", ok=False)
    assert (said.count("working"), said.count("exited with code 1")) == (1, 1)
    status = stack.get("flows/fails")
    assert (status["active"], status["lastRuntime"]) == (True, None)
    assert "No such file" in stack.cli("run", "describe", "--file", "sheet=absent", ok=False)


def test_a_manual_run_works_on_a_stopped_flow_and_leaves_it_stopped(stack):
    failing = stack.send("stopped", {"do": "fail"})
    stack.settled(failing)
    assert stack.settled(stack.post("flows/stopped/runs")["triggerId"])["status"] == "SUCCESS"
    assert not stack.get("flows/stopped")["active"]
    assert stack.settled(failing)["runs"][0]["attempts"] == 1


def test_waiting_flows_pass_values_and_files_down_with_a_single_worker(stack):
    files = {"sheet": (SHEET["name"], SHEET["content"].encode())}
    parents = [stack.post("flows/parent/runs", files=files)["triggerId"] for _ in range(3)]
    for parent in parents:
        assert stack.seen(parent)["results"][0]["status"] == "SUCCESS"
    grandchild = stack.journal("seen", flow="describe")[-1]["variables"]
    assert (grandchild["count"], grandchild["sheet"]) == ("2.5", SHEET)


def test_a_childs_failure_fails_only_a_parent_that_waits(stack):
    waited = stack.settled(stack.post("flows/waits_for_failure/runs")["triggerId"])
    assert waited["status"] == "ERROR"
    assert "exited with code 1" in waited["lastError"]
    child = stack.seen(stack.post("flows/does_not_wait/runs")["triggerId"])["results"][0]
    assert stack.settled(child["triggerId"])["status"] == "ERROR"
    stack.post("flows/fails/deactivate")
    assert "inactive" in stack.cli("run", "waits_for_failure", "--wait", ok=False)


def test_a_parent_stops_waiting_for_a_child_that_is_discarded(stack):
    stack.seen(stack.post("flows/rare/runs")["triggerId"])
    parent = stack.post("flows/waits_for_rare/runs")["triggerId"]
    (child,) = until(lambda: stack.get("triggers", flow="rare", status="QUEUED")["items"])
    stack.post("triggers/discard", json={"ids": [child["id"]]})
    ended = stack.settled(parent)
    assert ended["status"] == "ERROR"
    assert f"trigger {child['id']} was discarded" in ended["lastError"]


@pytest.mark.parametrize(
    "content",
    [
        "order,parcel\n1001,00340434161094042557\n",
        "\ufeffOrder ; Parcel\r\n\r\n1001; 00340434161094042557\r\n;\r\n",
    ],
)
def test_the_parcels_example_imports_an_upload(project, content):
    stack = project()
    shutil.copytree(ROOT / "examples/parcels", stack.folder, dirs_exist_ok=True)
    run_id = stack.up().called("parcels", files={"upload": ("p.csv", content.encode())})
    assert "Order 1001 is in parcel 00340434161094042557" in stack.messages(run_id)
    assert stack.settled(run_id)["status"] == "SUCCESS"
