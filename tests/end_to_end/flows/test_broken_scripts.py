import json

from tests.harness.stack import flow

SCRIPTS = {
    "crlf": (b"#!/bin/sh\r\n", "CRLF"),
    "env": (b"#!/usr/bin/env sh\r\n", "CRLF"),
    "bom": ("#!/bin/sh\n".encode("utf-8-sig"), "byte-order mark"),
    "bare": (b"true\n", "not start with a #! line"),
    "absent": (b"#!/absent/sh\n", "/absent/sh"),
    "sound": (b"#!/bin/sh\nabsent-program\n", "exited with code 127"),
}


def with_scripts(project, *names):
    stack = project("".join(flow(name, steps=f'[{{ command = ["./{name}"] }}]') for name in names))
    for name in names:
        (stack.folder / name).write_bytes(SCRIPTS[name][0])
        (stack.folder / name).chmod(0o755)
    return stack


def test_check_names_the_cause(project):
    refusal = with_scripts(project, "crlf").cli("check", ok=False)
    assert "steps[0].command: ./crlf has Windows (CRLF)" in refusal
    (warning,) = json.loads(with_scripts(project, "absent").cli("check", "--json"))["warnings"]
    assert "/absent/sh" in warning


def test_the_steps_error_names_the_cause(project):
    stack = with_scripts(project, *SCRIPTS).up()
    for name, (_, cause) in SCRIPTS.items():
        assert cause in "\n".join(stack.messages(stack.send(name)))
