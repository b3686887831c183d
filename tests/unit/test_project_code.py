"""Reading the project's Python files, and trying their imports."""

import asyncio
import os
from contextlib import closing

import pytest

from tests.harness.stack import alive
from tests.harness.waiting import until
from tidegate.project import python_files
from tidegate.service.warden import Warden
from tidegate_runner.code_answers import try_imports
from tidegate_runner.pool.codebase import Code


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("time.sleep(60)", "have not ended after 3 s"),
        ("os._exit(3)", "exited with code 3"),
        ("sys.exit('usage')", "SystemExit: usage"),
        ("input()", "EOFError"),
    ],
)
def test_a_trial_of_imports_ends_with_all_that_it_started(tmp_path, ending, error):
    start = "print(subprocess.Popen(['sleep', '60']).pid, file=open('pid', 'w'), flush=True)"
    (tmp_path / "odd.py").write_text(f"import os, subprocess, sys, time\n{start}\n{ending}")
    with closing(Warden()) as warden:
        seconds = 3 if "sleep" in ending else 30
        trial = try_imports(Code(tmp_path), ["odd:step"], os.environ, warden, seconds)
        (failure,) = asyncio.run(trial)
    assert error in failure.error
    until(lambda: not alive(int((tmp_path / "pid").read_text())))


def test_only_the_projects_own_python_files_are_read(tmp_path):
    own = ["a.py", "pkg/__init__.py", "src/my-lib/deep/b.py"]
    others = [".git/x.py", "node_modules/x.py", "env/lib/x.py", "env/pyvenv.cfg", "data/y/x.py"]
    for name in [*own, *others, *(f"data/{n}.csv" for n in range(2001))]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "pkg" / "up").symlink_to("..")
    (tmp_path / "loop.py").symlink_to("loop.py")
    assert sorted(map(os.fsdecode, python_files.read(tmp_path))) == own
