"""What is measured. Each starts from an empty store and stops when its block ends."""

import contextlib
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from tests.harness.brokers import Cluster
from tests.harness.site import Site
from tests.harness.stack import TIDEGATE, Stack, flow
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
_RESTATE = """
base-dir = "{folder}"
listen-mode = "tcp"
bind-ip = "127.0.0.1"
bind-port = {node}
advertised-host = "127.0.0.1"
disable-telemetry = true
default-num-partitions = 2
log-filter = "warn"
admin = {{ bind-address = "127.0.0.1:{admin}", disable-web-ui = true }}
ingress.bind-address = "127.0.0.1:{ingress}"
worker.invoker.concurrent-invocations-limit = {limit}
"""
_RESTATE_COMPLETED = re.compile(r'invoker_invocation_tasks_total{.*status="completed".*} (\d+)')


class Contender(NamedTuple):
    port: int
    # How many triggers have a readable, successful result.
    finished: Callable[[], int] | None = None
    stack: Stack | None = None
    processes: Callable[[], list[psutil.Process]] | None = None
    # Where triggers are posted. `{key}` stands for the trigger's key.
    path: str = "/hooks/bench"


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


def _projected(data, query, *values):
    """Asks the tables that the API reads: listing thousands would be a load."""
    path = schema.database(data / "projection")
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        return int(db.execute(query, values).fetchone()[0])


def succeeded(data):
    """Of all flows."""
    return _projected(data, "SELECT total(count) FROM counts WHERE status = 'SUCCESS'")


def received(data, source):
    newest = "SELECT queue FROM triggers WHERE webhook = ? ORDER BY seq DESC LIMIT 1"
    return _projected(data, f"SELECT total(total) FROM queues WHERE id = ({newest})", source)


def many_flows(count):
    return "".join(flow(f"bench{number}", steps=NOTHING) for number in range(count))


@contextlib.contextmanager
def up(toml, active=True, slow=None, command=TIDEGATE):
    """`tidegate up`, for a project that has the flow `bench`."""
    with project(toml) as stack:
        if slow is not None:
            stack.env["TIDEGATE_NATS_SERVER"] = str(wrapper := stack.folder / "slow-broker")
            wrapper.write_text(
                _SLOW_BROKER.format(more=slow, broker=shlex.quote(str(nats_binary.find())))
            )
            wrapper.chmod(0o700)
        stack.up(command=command).settled(stack.send("bench", {"key": 0}))
        if not active:
            stack.post("flows/bench/deactivate")
        yield Contender(stack.port, lambda: succeeded(stack.data), stack, stack.tree)


def tidegate(active=True, flows=0, slow=None, command=TIDEGATE):
    """With the flow `bench`, and `bench0` onwards if asked for."""
    return up(flow("bench", steps=NOTHING) + STAMP + many_flows(flows), active, slow, command)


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
        yield psutil.Process(process.pid)
    finally:
        kill_tree(process.pid)
        process.wait()


def _trees(*roots):
    return lambda: [process for root in roots for process in (root, *root.children(recursive=True))]


@contextlib.contextmanager
def _granian(module, *options, env=None):
    port = free_port()
    command = (sys.executable, "-m", "granian", "--interface", "asgi", "--port", port, *options)
    with _process(*command, f"benchmarks.peers.{module}:app", env=env) as server:
        until(lambda: listening(port))
        yield port, server


@contextlib.contextmanager
def no_store():
    with _granian("no_store") as (port, _):
        yield Contender(port)


@contextlib.contextmanager
def _redis():
    import redis

    port = free_port()
    command = ("redis-server", "--bind", "127.0.0.1", "--port", port)
    synced = ("--appendonly", "yes", "--appendfsync", "always", "--save", "")
    with scratch() as folder, _process(*command, "--dir", folder, *synced) as server:
        until(lambda: listening(port))
        env = os.environ | {"BENCH_REDIS": f"redis://127.0.0.1:{port}"}
        yield redis.Redis(port=port), env, server


@contextlib.contextmanager
def taskiq(task="nothing", in_flight=200, url="", workers=2):
    """`url` is where the task `call` posts to."""
    worker = (sys.executable, "-m", "taskiq", "worker", "benchmarks.peers.with_taskiq:broker")
    options = ("--workers", workers, "--max-async-tasks", in_flight // workers)
    with _redis() as (store, env, redis):
        env |= {"BENCH_TASK": task, "BENCH_URL": url}
        with (
            _process(*worker, *options, "--log-level", "WARNING", env=env) as pool,
            _granian("with_taskiq", env=env) as (port, front),
        ):
            until(lambda: store.exists("taskiq"))
            # Each result is a key, and so is the stream.
            yield Contender(port, lambda: store.dbsize() - 1, None, _trees(redis, pool, front))


@contextlib.contextmanager
def celery():
    worker = (sys.executable, "-m", "celery", "--app", "benchmarks.peers.with_celery:celery")
    with (
        _redis() as (store, env, _),
        _process(*worker, "worker", "--concurrency", 2, "--loglevel", "WARNING", env=env),
        _granian("with_celery", env=env) as (port, _),
    ):
        # Each result is a key. Celery's few others come and go.
        yield Contender(port, store.dbsize)


@contextlib.contextmanager
def restate(handler, in_flight):
    """Triggers are one-way sends to a virtual object."""
    node, admin, ingress = free_port(), free_port(), free_port()
    with (
        scratch() as folder,
        httpx.Client(trust_env=False, timeout=60) as http,
        _granian("with_restate", "--http", 2) as (port, handlers),
    ):
        settings = folder / "restate.toml"
        settings.write_text(
            _RESTATE.format(folder=folder, node=node, admin=admin, ingress=ingress, limit=in_flight)
        )

        def register():
            with contextlib.suppress(httpx.TransportError):
                deployment = {"uri": f"http://127.0.0.1:{port}"}
                return http.post(
                    f"http://127.0.0.1:{admin}/deployments", json=deployment
                ).is_success

        def call():
            return http.post(f"http://127.0.0.1:{ingress}/bench/0/{handler}", json={}).is_success

        def finished():
            """From its metrics, since a query of the stored outcomes would be a load."""
            # A reading costs it some milliseconds, so they must not come too often.
            time.sleep(0.1)
            metrics = http.get(f"http://127.0.0.1:{node}/metrics").text
            return sum(map(int, _RESTATE_COMPLETED.findall(metrics)))

        program = Path(sys.executable).with_name("restate-server")
        with _process(program, "--config-file", settings) as server:
            until(register, 60)
            until(call, 60)
            path = f"/bench/{{key}}/{handler}/send"
            yield Contender(ingress, finished, None, _trees(server, handlers), path)
