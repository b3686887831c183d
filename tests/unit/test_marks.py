"""A worker's look at itself must not fail because of what steps have done."""

import subprocess
import sys

SCRIPT = """
import os, resource, subprocess
from tidegate_runner.worker.marks import Marks

marks, grown = Marks(2**20), []
marks.weigh("flow")
subprocess.run("true")
grown.append(b"x" * 2**29)
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
marks.weigh("flow")
assert not marks.spent
marks.inspect("flow")
assert marks.spent
marks.spent = False
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
marks.weigh("flow")
assert marks.spent
"""


def test_a_worker_outlasts_steps_that_use_up_its_open_files():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
