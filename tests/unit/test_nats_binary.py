"""Which nats-server `up` takes."""

import shutil
from pathlib import Path

import pytest

from tests.harness.receiver import receiver
from tidegate_cli.up import nats_binary


def test_an_older_broker_on_the_path_or_in_the_cache_is_passed_over(tmp_path, monkeypatch):
    good = nats_binary.find()
    (tmp_path / "tidegate").mkdir()
    for old in (tmp_path / "nats-server", tmp_path / "tidegate/nats-server"):
        old.write_text("#!/bin/sh\necho nats-server: v2.12.15\n")
        old.chmod(0o755)
    monkeypatch.delenv("TIDEGATE_NATS_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nats_binary, "from_release", lambda to: Path(shutil.copy(good, to)))
    assert nats_binary.find().read_bytes() == good.read_bytes()


def test_a_download_that_breaks_off_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cut = (200, {"Content-Length": 100, "Connection": "close"}, b"half")
    with receiver(lambda _: cut) as server, pytest.raises(nats_binary.FetchFailed, match="broke"):
        nats_binary.from_release(tmp_path, server.url)
