"""What is measured. Each starts from an empty store and stops when its block ends."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.harness.stack import Stack, flow
from tests.harness.waiting import free_port, listening, until
from tidegate.warden import kill_tree

NOTHING = '[{ python = "bench:nothing" }]'
STEPS = "def nothing(ctx):\n    pass\n"


class Contender(NamedTuple):
    port: int
    # How many triggers have a readable, successful result.
    finished: Callable[[], int] | None = None


@contextlib.contextmanager
def scratch():
    """Beside the checkout: /tmp may be memory, where a sync costs nothing."""
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as folder:
        yield Path(folder)


@contextlib.contextmanager
def project(toml, steps=STEPS, env=None):
    with scratch() as folder, contextlib.closing(Stack(folder, toml, env)) as stack:
        (folder / "bench.py").write_text(steps)
        yield stack
        stack.stop()


@contextlib.contextmanager
def tidegate(active=True):
    with project(flow("bench", steps=NOTHING)) as stack:
        stack.up().settled(stack.send("bench"))
        if not active:
            stack.post("flows/bench/deactivate")
        yield Contender(stack.port, lambda: stack.get("flows/bench")["counts"]["SUCCESS"])


@contextlib.contextmanager
def _process(*command, env=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), env=env, start_new_session=True, **quiet)
    try:
        yield
    finally:
        kill_tree(process.pid)
        process.wait()


@contextlib.contextmanager
def _granian(module, env=None):
    port = free_port()
    app = f"benchmarks.peers.{module}:app"
    with _process(
        *(sys.executable, "-m", "granian", "--interface", "asgi", "--port", port, app), env=env
    ):
        until(lambda: listening(port))
        yield port


@contextlib.contextmanager
def no_store():
    with _granian("no_store") as port:
        yield Contender(port)


@contextlib.contextmanager
def _redis():
    import redis

    port = free_port()
    synced = ("--appendonly", "yes", "--appendfsync", "always", "--save", "")
    with (
        scratch() as folder,
        _process("redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", folder, *synced),
    ):
        until(lambda: listening(port))
        yield redis.Redis(port=port), os.environ | {"BENCH_REDIS": f"redis://127.0.0.1:{port}"}


@contextlib.contextmanager
def taskiq():
    worker = (sys.executable, "-m", "taskiq", "worker", "benchmarks.peers.with_taskiq:broker")
    options = ("--workers", 2, "--max-async-tasks", 100, "--log-level", "WARNING")
    with (
        _redis() as (store, env),
        _process(*worker, *options, env=env),
        _granian("with_taskiq", env) as port,
    ):
        # Each result is a key, and so is the stream.
        yield Contender(port, lambda: store.dbsize() - 1)
