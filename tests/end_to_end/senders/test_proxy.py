"""deploy/nginx.conf in a real nginx with TLS, in front of a real gateway and a broken one."""

import contextlib
import getpass
import os
import shutil
import socketserver
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.harness import ROOT
from tests.harness.browser import chromium, press, sign_in
from tests.harness.stack import ADMIN_TOKEN, Api, flow
from tests.harness.waiting import free_port, listening, until

SITE = ROOT / "deploy/nginx.conf"
TOKEN = "the-senders-token"
PROJECT = flow("orders").replace("public = true", f'token = "{TOKEN}"') + "[webhooks.generated]"
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class HangsUp(socketserver.BaseRequestHandler):
    """A gateway that dies with the request in its hands."""

    def handle(self):
        self.request.recv(65536)


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project(PROJECT).up()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(["openssl", *request.split(), *files.split()], cwd=stack.folder, check=True)
    return stack


@contextlib.contextmanager
def nginx(stack, folder, first_gateway):
    """Its first request goes to `first_gateway`."""
    proxy, site = Api(free_port()), SITE.read_text()
    for shipped, local in {
        "gateway-1:8080": f"127.0.0.1:{first_gateway}",
        "gateway-2:8080": f"127.0.0.1:{stack.port}",
        "listen 8443": f"listen 127.0.0.1:{proxy.port}",
        "/etc/nginx/tls": str(stack.folder),
        "/var/log/nginx": str(folder),
    }.items():
        assert shipped in site
        site = site.replace(shipped, local)
    paths = "".join(f"{name}_temp_path {name};" for name in TEMPORARY)
    main = f"daemon off; user {getpass.getuser()} root; pid pid; error_log stderr; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ {paths}\n{site} }}")
    program = shutil.which("nginx") or Path(sys.executable).with_name("nginx")
    with (folder / "error.log").open("w") as errors:
        command = [program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
        process = subprocess.Popen(command, stderr=errors)
    trusted = ssl.create_default_context(cafile=stack.folder / "cert.pem")
    url = proxy.url.replace("http:", "https:")
    try:
        until(lambda: listening(proxy.port) or process.poll() is not None)
        assert process.poll() is None, (folder / "error.log").read_text()
        with httpx.Client(base_url=url, verify=trusted, timeout=40, trust_env=False) as proxy.http:
            yield proxy
    finally:
        process.terminate()
        process.wait()


@pytest.fixture
def proxy(stack, tmp_path):
    """With its first gateway down."""
    with nginx(stack, tmp_path, free_port()) as started:
        yield started


def deliveries(stack):
    return len(stack.get("triggers", webhook="orders")["items"])


def test_the_largest_body_goes_to_the_other_gateway_if_one_is_down(proxy, stack):
    body, path = os.urandom(32 * 2**20), httpx.URL(stack.get("webhooks/generated")["url"]).path
    trigger_id = proxy.http.post(path, content=body).json()["triggerId"]
    assert proxy.admin("GET", f"triggers/{trigger_id}/payload").content == body


@pytest.mark.parametrize("method", ["GET", "PUT", "POST"])
def test_a_delivery_that_a_gateway_has_taken_is_not_sent_again(stack, tmp_path, method):
    before = deliveries(stack)
    with socketserver.TCPServer(("127.0.0.1", 0), HangsUp) as broken:
        threading.Thread(target=broken.handle_request, daemon=True).start()
        with nginx(stack, tmp_path, broken.server_address[1]) as proxy:
            assert proxy.http.request(method, f"/hooks/orders?t={TOKEN}").status_code == 502
            stack.settled(proxy.send("orders", {}, params={"t": TOKEN}))
    assert deliveries(stack) == before + 1


def test_the_logs_hold_no_token_and_no_generated_path(stack, tmp_path):
    generated = stack.get("webhooks/generated")["url"].rpartition("/")[2]
    with nginx(stack, tmp_path, free_port()) as proxy:
        stack.settled(proxy.send("orders", {}, params={"t": TOKEN}))
        proxy.send(generated)
    logs = (tmp_path / "access.log").read_text() + (tmp_path / "error.log").read_text()
    assert logs.count("POST /hooks/") == 2
    assert TOKEN not in logs
    assert generated not in logs


def test_events_arrive_as_they_happen(proxy, stack):
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    with proxy.http.stream("GET", "/api/events?type=RunFinished", headers=headers) as events:
        trigger_id = stack.send("orders", {}, params={"t": TOKEN})
        assert any(trigger_id in line for line in events.iter_lines())


def test_signing_in_over_tls_gives_a_secure_cookie(proxy):
    origin = {"Origin": str(proxy.http.base_url)}
    reply = proxy.http.post("/sign-in", data={"token": ADMIN_TOKEN}, headers=origin)
    assert reply.headers["location"] == "/"
    assert "; Secure" in reply.headers["set-cookie"]
    assert proxy.http.get("/api/flows").status_code == 200


def test_the_console_finds_and_replays_a_delivery_in_a_browser_over_tls(proxy, stack):
    sent = stack.settled(stack.send("orders", {"note": "over tls"}, params={"t": TOKEN}))["id"]
    options = {"base_url": str(proxy.http.base_url), "ignore_https_errors": True}
    with chromium() as browser, browser.new_context(**options) as context:
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"/search?q={sent[:16]}")
        sign_in(page)
        expect(page.locator("#payload")).to_contain_text("over tls")
        press(page, "Replay")
        until(lambda: stack.get(f"triggers/{sent}")["replays"] or page.wait_for_timeout(20))
