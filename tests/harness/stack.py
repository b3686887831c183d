"""A project folder with Tidegate's processes around it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import httpx
import psutil

from tests.harness.waiting import free_port, until

ADMIN_TOKEN = "admin-token-for-tests"
DESCRIBE = '[{ python = "scripted:describe" }]'
TIDEGATE = [sys.executable, "-P", "-m", "tidegate_cli"]


def flow(name, *lines, steps='[{ python = "scripted:step" }]', webhook=""):
    """TOML for a flow with an open webhook of the same name."""
    return (
        f'[webhooks.{name}]\npath = "{name}"\npublic = true\n{webhook}\n'
        f'[flows.{name}]\nwebhook = "{name}"\nsteps = {steps}\n' + "\n".join(lines) + "\n"
    )


def url_flow(name, *lines, steps='[{ python = "scripted:step" }]', trigger=""):
    """TOML for a flow with a URL trigger whose id is its name."""
    keys = ", ".join(filter(None, [f'id = "{name}", public = true', trigger]))
    return (
        f"[flows.{name}]\nsteps = {steps}\nurl_trigger = {{ {keys} }}\n" + "\n".join(lines) + "\n"
    )


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Api:
    """One gateway, as senders and operators call it."""

    def __init__(self, port, address="127.0.0.1"):
        self.port, self.address = port, address
        self.url = f"http://{address}:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=40, trust_env=False)
        weakref.finalize(self, self.http.close)

    def ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").status_code == 200

    def admin(self, method, path, **options):
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        return self.http.request(method, f"/api/{path}", headers=headers, **options)

    def get(self, path, **params):
        reply = self.admin("GET", path, params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def post(self, path, **options):
        reply = self.admin("POST", path, **options)
        assert reply.is_success, reply.text
        return reply.json()

    def send(self, hook, script=None, **options):
        """Delivers a webhook and gives the trigger's id."""
        reply = self.http.post(f"/hooks/{hook}", json=script, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()["triggerId"]

    def call(self, url_id, method="POST", **more):
        """Calls a URL trigger. What is not one of httpx's options is a query parameter."""
        options = {
            k: more.pop(k) for k in ("json", "data", "files", "content", "headers") if k in more
        }
        return self.http.request(method, "/api/flow/v1", params={"id": url_id, **more}, **options)

    def called(self, url_id, **more):
        reply = self.call(url_id, **more)
        assert reply.status_code == 200, reply.text
        return reply.json()["runId"]

    def settled(self, trigger_id):
        """The trigger once it is final or its flow has stopped."""
        return self.get(f"triggers/{trigger_id}", wait=30)

    def running(self, trigger_id):
        """Waits for the trigger's cycle to start, and gives the run's id."""
        until(lambda: self.get(f"triggers/{trigger_id}")["status"] == "RUNNING")
        return self.get(f"triggers/{trigger_id}")["runs"][0]["runId"]

    def metrics(self):
        return self.http.get("/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}).text

    def findings(self):
        """What the doctor has against the installation, as one text."""
        items = self.get("doctor")["items"]
        return "\n".join(f"{f['level']}: {f['what']}" for f in items if f["level"] != "ok")

    def messages(self, trigger_id):
        return [line["message"] for line in self.settled(trigger_id)["log"]]


class Stack(Api):
    def __init__(self, folder, toml, env=None, address="127.0.0.1"):
        super().__init__(free_port(), address)
        self.folder = Path(folder)
        self.data = self.folder / ".tidegate"
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("scripted.py"), self.folder)
        self.write(toml)
        own = ("TIDEGATE_NATS_SERVER",)
        self.env = {k: v for k, v in os.environ.items() if "TIDEGATE_" not in k or k in own}
        self.env |= {"TIDEGATE_ADMIN_TOKEN": ADMIN_TOKEN, **(env or {})}
        self._started = []

    def write(self, toml):
        (self.folder / "tidegate.toml").write_text(toml)

    def start(self, *arguments, command=TIDEGATE):
        with (self.folder / "output").open("a") as output:
            process = subprocess.Popen(
                [*command, *map(str, arguments)],
                cwd=self.folder,
                env=self.env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def up(self, *arguments, command=TIDEGATE):
        banners = self.output().count("is ready at")
        self.process = self.start("up", "--port", self.port, *arguments, command=command)

        def announced():
            assert self.process.poll() is None, self.output()
            return self.output().count("is ready at") > banners

        until(announced, 60)
        return self

    def serve(self, service, broker, *arguments, **how):
        outside = ("--nats", broker.url, "--nats-monitor", broker.monitor)
        return self.start("serve", service, "--port", self.port, *outside, *arguments, **how)

    def serve_all(self, broker, *arguments, services=("gateway", "scheduler", "runner", "queue")):
        """Separate services with no supervisor, by name."""
        self.env["TIDEGATE_URL"] = self.url
        processes = {name: self.serve(name, broker, *arguments) for name in services}
        until(self.ready, 40)
        self.cli("apply")
        return processes

    def second_gateway(self):
        """Beside `up`, with a projection of its own."""
        other = Api(free_port())
        self.start(
            "serve",
            "gateway",
            "--port",
            other.port,
            "--nats",
            self.nats,
            "--data",
            f"data{other.port}",
        )
        until(other.ready, 40)
        return other

    def cli(self, *arguments, ok=True, cwd=None, typed=""):
        done = subprocess.run(
            [*TIDEGATE, *map(str, arguments)],
            cwd=cwd or self.folder,
            input=typed,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout if ok else done.stderr + done.stdout

    def apply(self, toml, *flags, ok=True):
        self.write(toml)
        return self.cli("apply", *flags, ok=ok)

    def output(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "output").read_text()
        return ""

    def journal(self, what=None, **wanted):
        """What the scripted step has noted."""
        path = self.folder / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        wanted |= {"what": what} if what else {}
        return [e for e in map(json.loads, lines) if all(e[k] == v for k, v in wanted.items())]

    def seen(self, trigger_id):
        assert self.settled(trigger_id)["status"] == "SUCCESS", self.messages(trigger_id)
        return self.journal("seen", id=trigger_id)[0]

    @property
    def nats(self):
        return (self.data / "broker" / "url").read_text().strip()

    def tree(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def pid(self, word):
        """The process under `up` with this word in its command line, once there is one."""

        def find():
            for process in self.tree():
                with contextlib.suppress(psutil.Error):
                    if word in " ".join(process.cmdline()):
                        return process.pid

        return until(find)

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        return self.process.wait(30)

    def close(self):
        self.http.close()
        for process in self._started:
            process.kill()
            process.wait()


def with_shop_steps(stack):
    shutil.copy(Path(__file__).with_name("shop_steps.py"), stack.folder / "shop.py")
    return stack
