from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def push(branch):
    body = {"ref": f"refs/heads/{branch}", "deleted": False, "after": "abc123"}
    return testing.run_flow("deploy", PROJECT, json=body, headers={"X-GitHub-Event": "push"})


def test_a_push_to_main_is_deployed():
    assert push("main").log == ["Deploying abc123"]


def test_another_branch_is_not():
    assert push("feature").status == "SKIPPED"
