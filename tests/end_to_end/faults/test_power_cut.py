"""A power cut under load, simulated on a file system of the test's own."""

import contextlib
import fcntl
import itertools
import os
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import alive, flow
from tests.harness.waiting import until

# This makes ext4 stop at once, and drop all that it has not yet written to its device.
_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, struct.pack("I", 2)
STEP = """
def count(ctx):
    ctx.state["n"] = ctx.state.get("n", 0) + 1
    ctx.emit("counted", {})
"""


class Disk:
    def __init__(self, folder):
        self._image, self.path = folder / "image", folder / "disk"
        self.path.mkdir()
        script = 'truncate -s 1G "$0" && mkfs.ext4 -q "$0" && mount -o loop "$0" "$1"'
        made = subprocess.run(["sh", "-c", script, self._image, self.path], capture_output=True)
        if made.returncode:
            pytest.skip(f"this user may not mount a file system: {made.stderr.decode()}")

    def cut_power(self):
        assert self.path.is_mount()
        descriptor = os.open(self.path, os.O_RDONLY)
        fcntl.ioctl(descriptor, _SHUT_DOWN, _WITHOUT_FLUSHING)
        os.close(descriptor)

    def boot(self):
        until(lambda: subprocess.run(["umount", self.path], capture_output=True).returncode == 0)
        subprocess.run(["mount", "-o", "loop", self._image, self.path], check=True)

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self._image.unlink()


def send_until_refused(url, key, accepted):
    with httpx.Client(trust_env=False, timeout=30) as http, contextlib.suppress(httpx.HTTPError):
        for number in itertools.count():
            # Some bodies are too large for an event, and go into the object store.
            body = {"key": key, "padding": "x" * (100_000 if number % 10 == 0 else 100)}
            accepted.append(http.post(url, json=body).raise_for_status().json()["triggerId"])


def test_nothing_that_was_accepted_is_lost_or_counted_twice(project, tmp_path):
    steps, key = '[{ python = "own:count" }]', 'key = "json:key"'
    stack = project(flow("f", "concurrency = 8", steps=steps, webhook=key) + "[topics.counted]")
    (stack.folder / "own.py").write_text(STEP)
    accepted = []
    with contextlib.closing(Disk(tmp_path)) as disk:
        stack.up("--data", data := disk.path / "data")
        pids, broker = [one.pid for one in stack.tree()], psutil.Process(stack.pid("nats-server"))
        with ThreadPoolExecutor(16) as pool:
            for key in range(16):
                pool.submit(send_until_refused, f"{stack.url}/hooks/f", key, accepted)
            until(lambda: len(accepted) > 400, 60)
            # Without power the broker would say nothing more. It must not here either, since ext4
            # can report success for a sync that its shutdown has cut off.
            broker.suspend()
            until(lambda: broker.status() == psutil.STATUS_STOPPED)
            (disk.path / "unsynced").write_text("this must be lost")
            disk.cut_power()
            stack.stop(signal.SIGKILL)
        until(lambda: not any(map(alive, pids)))
        disk.boot()
        assert not any(file.read_text() for file in disk.path.glob("unsynced"))

        stack.up("--data", data)
        until(lambda: stack.get("flows/f")["waiting"] == 0, 60)
        assert {stack.settled(one)["status"] for one in accepted} == {"SUCCESS"}
        done = until(lambda: (c := stack.get("flows/f")["counts"])["RUNNING"] == 0 and c["SUCCESS"])
        assert sum(stack.get("flows/f/state", key=key)["n"] for key in range(16)) == done
        url = (data / "broker" / "url").read_text().strip()
        until(lambda: len(stored_events(url, "TIDEGATE_TRIGGERS", "counted")) == done)
        stack.stop()
