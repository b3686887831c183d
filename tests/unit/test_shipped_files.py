"""What users copy or fetch: examples, project files in the docs, Compose files and the broker."""

import functools
import hashlib
import http.server
import io
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
import yaml

from tests.harness import ROOT
from tests.harness.brokers import IMAGE
from tidegate.basics import units
from tidegate.project import project_file
from tidegate.service.settings import SERVICES
from tidegate_cli import step_code
from tidegate_cli.up import nats_binary


@pytest.mark.parametrize("folder", sorted((ROOT / "examples").iterdir()), ids=lambda f: f.name)
def test_every_example_passes_check(folder):
    assert list(step_code.check(project_file.load(folder), folder)) == []


def test_every_project_file_in_the_docs_is_valid():
    pages = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    blocks = re.findall(r"```toml(?: file=\S+)?\n(.*?)```", pages, re.DOTALL)
    assert blocks
    for block in blocks:
        project_file.parse(block)


def test_every_link_in_the_docs_leads_to_a_page_and_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            text = target.read_text() if anchor and target.is_file() else ""
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    text = (ROOT / "deploy/tidegate.service").read_text()
    unit = tmp_path / "tidegate.service"
    unit.write_text(text.replace("/opt/tidegate/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and "tidegate" not in done.stderr, done.stderr


def test_compose_runs_each_service_with_a_health_check_and_a_synced_broker():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    for name in SERVICES:
        assert services[name]["command"][:2] == ["serve", name]
        assert "/readyz" in " ".join(services[name]["healthcheck"]["test"])
    waits = units.seconds(services["runner"]["environment"]["TIDEGATE_STOP_TIMEOUT"])
    assert units.seconds(services["runner"]["stop_grace_period"]) >= waits + 15
    assert services["nats"]["image"] == IMAGE
    config = ROOT / "deploy/nats.conf"
    assert "sync_interval: always" in config.read_text()
    check = [nats_binary.find(), "-t", "--config", config]
    subprocess.run(check, check=True, env={"NATS_PASSWORD": '"0123abc"'})


def test_the_compose_cluster_has_three_nodes_and_two_of_each_service_behind_the_proxy():
    text = re.sub(r"\$\{NATS_\w+[^}]*\}", "0123abc", (ROOT / "compose.yaml").read_text())
    services = yaml.safe_load(text)["services"]
    cluster = {name: one for name, one in services.items() if one["profiles"] == ["cluster"]}
    for name in SERVICES:
        assert [one.get("command") for one in cluster.values()].count(["serve", name]) == 2
    for one in cluster.values():
        assert set(one.get("depends_on", ())) <= set(cluster)
    proxied = re.findall(r"server ([\w-]+):8080", (ROOT / "deploy/nginx.conf").read_text())
    assert proxied == list(cluster["proxy"]["depends_on"])
    check = [nats_binary.find(), "-t", "--config", ROOT / "deploy/nats-cluster.conf"]
    for name in ("nats-1", "nats-2", "nats-3"):
        assert cluster[name]["environment"]["NATS_NAME"] == name
        subprocess.run(check, check=True, env=cluster[name]["environment"])


@pytest.mark.parametrize("tampered", [False, True])
def test_a_release_is_checked_against_its_published_checksum(tmp_path, tampered):
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    name = f"nats-server-{nats_binary.RELEASE}-{platform.system().lower()}-{machine}"
    archive = tmp_path / nats_binary.RELEASE / f"{name}.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        member = tarfile.TarInfo(f"{name}/nats-server")
        member.size = 6
        tar.addfile(member, io.BytesIO(b"binary"))
    digest = hashlib.sha256(archive.read_bytes() + b"!" * tampered).hexdigest()
    archive.with_name("SHA256SUMS").write_text(f"{digest}  {archive.name}\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fetch = functools.partial(
            nats_binary.from_release, tmp_path, f"http://127.0.0.1:{server.server_port}"
        )
        if tampered:
            with pytest.raises(nats_binary.FetchFailed, match="checksum"):
                fetch()
        else:
            assert fetch().read_bytes() == b"binary"
        server.shutdown()


@pytest.mark.parametrize("page", ["docs/reference/architecture.md", "CONTRIBUTING.md"])
def test_the_paths_that_guide_a_newcomer_exist(page):
    roots = {
        "tidegate": "shared/tidegate",
        "gateway": "services/gateway/tidegate_gateway",
        "runner": "services/runner/tidegate_runner",
        "queue": "services/queue/tidegate_queue",
        "cli": "cli/tidegate_cli",
        "tests": "tests",
    }
    named = re.findall(rf"`({'|'.join(roots)})/([\w./]+)`", (ROOT / page).read_text())
    assert named
    assert [path for root, path in named if not (ROOT / roots[root] / path).exists()] == []
