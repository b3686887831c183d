"""What is measured. Each starts from an empty store and stops when its block ends."""

import contextlib
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.harness.brokers import Cluster
from tests.harness.site import Site
from tests.harness.stack import Stack, flow
from tests.harness.waiting import free_port, listening, until
from tidegate.basics.processes import kill_tree
from tidegate_cli.up import nats_binary
from tidegate_gateway.projection import schema

NOTHING = '[{ python = "bench:nothing" }]'
_STEPS = Path(__file__).with_name("steps.py")
STAMP = flow("stamp", steps='[{ python = "bench:stamp" }]')
_SLOW_BROKER = """#!/bin/sh
exec strace --daemonize --follow-forks --seccomp-bpf --output /dev/null -e signal=none \\
  -e trace=fsync,fdatasync,renameat -e inject=fsync,fdatasync:delay_enter=2000 {more} {broker} "$@"
"""
# strace cannot single out the two O_SYNC writes of an atomic batch, so their 4 ms are spread over
# the batch's three renames.
SLOW_FSYNC, SLOW_O_SYNC_TOO = "", "-e inject=renameat:delay_enter=1333"


class Contender(NamedTuple):
    port: int
    # How many triggers have a readable, successful result.
    finished: Callable[[], int] | None = None
    stack: Stack | None = None


@contextlib.contextmanager
def scratch():
    """Beside the checkout: /tmp may be memory, where a sync costs nothing."""
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path.cwd()) as folder:
        yield Path(folder)
    # So that the next contender does not pay for this one's writes.
    os.sync()


@contextlib.contextmanager
def project(toml, env=None):
    with scratch() as folder, contextlib.closing(Stack(folder, toml, env)) as stack:
        shutil.copy(_STEPS, folder / "bench.py")
        yield stack
        stack.stop()


def succeeded(data):
    """Of all flows, from the tables that the API reads: listing thousands would be a load."""
    path = schema.database(data / "projection")
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        return int(
            db.execute("SELECT total(count) FROM counts WHERE status = 'SUCCESS'").fetchone()[0]
        )


def many_flows(count):
    return "".join(flow(f"bench{number}", steps=NOTHING) for number in range(count))


@contextlib.contextmanager
def tidegate(active=True, flows=0, slow=None):
    """With the flow `bench`, and `bench0` onwards if asked for."""
    with project(flow("bench", steps=NOTHING) + STAMP + many_flows(flows)) as stack:
        if slow is not None:
            stack.env["TIDEGATE_NATS_SERVER"] = str(wrapper := stack.folder / "slow-broker")
            wrapper.write_text(
                _SLOW_BROKER.format(more=slow, broker=shlex.quote(str(nats_binary.find())))
            )
            wrapper.chmod(0o700)
        stack.up().settled(stack.send("bench"))
        if not active:
            stack.post("flows/bench/deactivate")
        yield Contender(stack.port, lambda: succeeded(stack.data), stack)


@contextlib.contextmanager
def cluster():
    """Three nodes and two of each service. The load goes to one gateway."""
    with (
        scratch() as folder,
        contextlib.closing(Cluster(folder)) as nodes,
        contextlib.closing(Stack(folder / "project", flow("bench", steps=NOTHING))) as stack,
    ):
        shutil.copy(_STEPS, stack.folder / "bench.py")
        Site(stack, nodes)
        stack.settled(stack.send("bench"))
        yield Contender(stack.port, lambda: succeeded(stack.folder / "data0"), stack)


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


@contextlib.contextmanager
def celery():
    worker = (sys.executable, "-m", "celery", "--app", "benchmarks.peers.with_celery:celery")
    with (
        _redis() as (store, env),
        _process(*worker, "worker", "--concurrency", 2, "--loglevel", "WARNING", env=env),
        _granian("with_celery", env) as port,
    ):
        # Each result is a key. Celery's few others come and go.
        yield Contender(port, store.dbsize)
