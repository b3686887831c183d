"""Scripts that the system cannot start, and those that only look so."""

import codecs
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.stack import flow
from tidegate.project import project_file
from tidegate.steps import scripts
from tidegate_cli import step_code

PROJECT = flow("orders", steps='[{ command = ["./job"] }]')
PLAIN = "#!/bin/sh\ntrue\n"
BROKEN_ANYWHERE = [
    (b"#!/bin/sh\r\ntrue\r\n", "CRLF"),
    (b"#!/bin/sh\rtrue\r", "CR line ends"),
    (b"#!/usr/bin/env sh\r\ntrue\r\n", "CRLF"),
    (PLAIN.encode("utf-8-sig"), "byte-order mark"),
    (codecs.BOM_UTF8 + b"#!/bin/sh\r\n", "byte-order mark.*CRLF"),
    *((PLAIN.encode(name), "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")),
    *((text, "not start with a #! line") for text in (b"true\n", b"", b"\n#!/bin/sh\n")),
    (b"#! \ntrue\n", "no interpreter"),
]
BROKEN_HERE = [
    (b"#!/absent/sh -e\n", "'/absent/sh'.*missing"),
    (b"#!sh\n", "'sh'.*missing"),
    (b"#!/usr/bin/env absent-shell\n", "'absent-shell'.*not on PATH"),
    (b"#!/usr/bin/env -S absent-shell -e\n", "'absent-shell'.*not on PATH"),
    *([(b"#!/usr/bin/env sh -e\n", "env -S")] if sys.platform == "linux" else []),
]


def write(folder, content):
    (folder / "tidegate.toml").write_text(PROJECT)
    (program := folder / "job").write_bytes(content)
    program.chmod(0o755)
    return program


def findings(folder):
    project = project_file.parse(PROJECT)
    return step_code.check(project, folder), step_code.warnings(project, folder)


@pytest.mark.parametrize(("content", "cause"), BROKEN_ANYWHERE)
def test_check_refuses_a_script_that_no_machine_can_start(tmp_path, content, cause):
    write(tmp_path, content)
    (fault,), warnings = findings(tmp_path)
    assert re.search(cause, fault.message)
    assert warnings == []


@pytest.mark.parametrize(("content", "cause"), BROKEN_HERE)
def test_a_missing_interpreter_is_a_warning_as_the_runner_may_have_it(tmp_path, content, cause):
    write(tmp_path, content)
    faults, (warning,) = findings(tmp_path)
    assert re.search(cause, warning.message)
    assert faults == []


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        b"#! /bin/sh -e\n# a later line may end so\r\n",
        b"#!/usr/bin/env sh\n",
        b"#!/usr/bin/env -S sh -e\r\n",
        b"#!./shell\n",
        pytest.param(Path(shutil.which("true")).read_bytes(), id="compiled"),
    ],
)
def test_a_program_that_starts_has_no_fault(tmp_path, content):
    (tmp_path / "shell").symlink_to("/bin/sh")
    subprocess.run([write(tmp_path, content)], cwd=tmp_path, check=True)
    assert findings(tmp_path) == ([], [])


@given(st.sampled_from([b"", b"#!", b"#!/usr/bin/env ", b"#!/usr/bin/env -S "]), st.binary())
def test_any_bytes_give_one_printable_line_or_nothing(tmp_path_factory, start, rest):
    fault = scripts.fault(write(tmp_path_factory.mktemp("script"), start + rest))
    assert fault is None or fault.isprintable()
