"""Real write errors, on a small file system of the test's own."""

import contextlib
import subprocess

import pytest

from tests.harness.brokers import on_broker
from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate.store import streams

NO_SPACE = "no space left on device"


@pytest.fixture
def disk(tmp_path):
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=600m", "tmpfs", tmp_path], capture_output=True
    )
    if mounted.returncode:
        pytest.skip(f"this user may not mount a file system: {mounted.stderr.decode()}")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextlib.contextmanager
def full(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**20))
    yield
    (disk / "filler").unlink()


def test_a_full_disk_is_named_everywhere_and_work_resumes_unaided(project, disk):
    stack = project(flow("orders")).up("--data", disk / "data")
    (stack.folder / "hold").touch()
    held = stack.send("orders", {"do": "hang", "while": "hold"})
    printing = stack.send("orders", {"do": "print", "text": "x" * 9000, "times": 9})
    waiting = stack.send("orders")
    stack.running(held)
    stack.get(f"triggers/{waiting}")
    with full(disk):
        (stack.folder / "hold").unlink()
        until(lambda: NO_SPACE in stack.http.get("/readyz").text)
        until(lambda: stack.http.get("/readyz").status_code == 503)
        problem = f"problem: the broker cannot write to its disk: {NO_SPACE}"
        until(lambda: problem in stack.findings())
        until(lambda: NO_SPACE in stack.get(f"triggers/{waiting}")["waitingFor"])
        assert NO_SPACE in stack.output()
        refused = stack.http.post("/hooks/orders", content=b"{}" + b" " * 50_000)
        assert (refused.status_code, NO_SPACE in refused.text) == (503, True)
    until(stack.ready, 30)
    later = until(lambda: stack.http.post("/hooks/orders").json().get("triggerId"))
    for trigger in (held, printing, waiting, later):
        until(lambda t=trigger: stack.admin("GET", f"triggers/{t}").json()["status"] == "SUCCESS")
    until(lambda: "problem: the broker" not in stack.findings())
    assert "Traceback" not in stack.output()


def test_a_start_on_a_full_disk_says_so_in_one_line(project, disk):
    stack = project(flow("orders"))
    arguments = ("up", "--data", disk / "data", "--port", stack.port)
    for _ in ("a new data folder", "one that has been used"):
        with full(disk):
            (line,) = stack.cli(*arguments, ok=False).splitlines()
        assert NO_SPACE in line.lower()
        stack.up("--data", disk / "data").stop()


def test_a_restart_on_a_fuller_disk_lowers_the_cap_only_if_asked(project, disk):
    stack = project(flow("orders"))
    stack.data = disk / "data"

    def cap_after_a_start(*flags):
        stack.up("--data", stack.data, *flags)
        info = on_broker(stack.nats, lambda js: js.stream_info(streams.TRIGGERS))
        stack.stop()
        return info.config.max_bytes

    first = cap_after_a_start()
    (disk / "others").write_bytes(bytes(310 * 2**20))
    assert cap_after_a_start() == first > 100 * 2**20
    assert cap_after_a_start("--max-store", "20MiB") == 10 * 2**20
