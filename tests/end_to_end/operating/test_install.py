"""What a newcomer does: install the wheel and follow the README."""

import functools
import re
import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.timeout(400)
def test_the_readmes_quickstart_works_from_a_wheel_outside_the_checkout(project, tmp_path):
    run = functools.partial(subprocess.run, check=True, cwd=tmp_path)
    run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT])
    run([sys.executable, "-m", "venv", "venv"])
    wheel = next(tmp_path.glob("*.whl"))
    run(
        [
            "venv/bin/pip",
            "install",
            "--quiet",
            "--no-compile",
            "-c",
            ROOT / "constraints.txt",
            wheel,
        ]
    )

    stack = project()
    (stack.folder / "tidegate.toml").unlink()
    run(["venv/bin/tidegate", "init", "--example", "shop", stack.folder])
    stack.up(command=[tmp_path / "venv/bin/tidegate"])
    curl = re.search(r"^curl .*", (ROOT / "README.md").read_text(), re.MULTILINE)[0]
    said = subprocess.check_output(curl.replace(":8080", f":{stack.port}"), shell=True, text=True)
    trigger = re.search(r'"triggerId":"(\w+)"', said)[1]
    assert stack.settled(trigger)["status"] == "SUCCESS"
    assert "Booked order 1001" in stack.messages(trigger)
