"""Backups restore into an empty broker with every kind of unfinished trigger."""

import asyncio
import hashlib
import shutil

import nats
import pytest

from tests.harness.stack import DESCRIBE, flow, url_flow
from tidegate.store import streams

LARGE = bytes(range(256)) * 12_000
PROJECT = (
    flow("waits", steps=DESCRIBE)
    + flow("parks", 'on_error = "park"')
    + url_flow("later", trigger='when_busy = "queue"')
)


@pytest.fixture(scope="module")
def saved(module_project):
    stack = module_project(PROJECT).up()
    stack.done = stack.settled(stack.send("waits"))["id"]
    stack.post("flows/waits/deactivate")
    stack.waiting = [stack.send("waits", content=body) for body in (b"small", LARGE)]
    (stack.folder / "broken").touch()
    stack.parked = stack.settled(stack.send("parks", {"do": "fail", "while": "broken"}))["id"]
    stack.delayed = stack.called("later", delayMinutes=60)
    stack.before = stack.get("triggers")
    assert "Triggers: 5" in stack.cli("backup", "live.zip")
    stack.too_late = stack.settled(stack.send("parks"))["id"]
    stack.stop()
    stack.file = stack.folder / "live.zip"
    return stack


def test_an_empty_broker_takes_up_where_the_backup_left_off(saved, project, broker):
    stack = project(PROJECT)
    # The projection that is left over is ahead of the backup, and must not be believed.
    shutil.copytree(saved.data / "projection", stack.data / "projection")
    stack.cli("restore", saved.file, "--nats", broker.url)
    stack.up("--nats", broker.url, "--nats-monitor", broker.monitor)
    assert stack.get(f"triggers/{saved.delayed}")["status"] == "SCHEDULED"
    assert stack.get("triggers") == saved.before
    assert stack.admin("GET", f"triggers/{saved.too_late}").status_code == 404
    stack.post("flows/waits/activate")
    digests = [stack.seen(one)["sha256"] for one in saved.waiting]
    assert digests == [hashlib.sha256(body).hexdigest() for body in (b"small", LARGE)]
    assert not stack.journal(id=saved.done)
    replay = stack.post("triggers/replay", json={"ids": [saved.parked]})["items"][0]
    assert stack.settled(replay["triggerIds"][0])["status"] == "SUCCESS"


def test_a_stopped_data_folder_is_backed_up_and_restored_but_never_overwritten(saved, project):
    assert "Triggers: 6" in saved.cli("backup", "stopped.zip")
    assert (saved.folder / "stopped.zip").stat().st_mode & 0o077 == 0
    assert "never overwrites" in saved.cli("restore", saved.file, ok=False)
    stack = project(PROJECT)
    stack.cli("restore", saved.folder / "stopped.zip")
    assert stack.up().settled(saved.too_late)["status"] == "SUCCESS"


def test_bad_files_and_places_are_named(saved, project):
    stack, whole = project(PROJECT), saved.file.read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    flags = whole.rindex(b"PK\x01\x02") + 8
    as_encrypted = whole[:flags] + bytes([whole[flags] ^ 1]) + whole[flags + 1 :]
    for content in (b"", whole[:middle], flipped, as_encrypted):
        (stack.folder / "bad.zip").write_bytes(content)
        assert "is damaged" in stack.cli("restore", "bad.zip", ok=False)
    assert "there is no log" in stack.cli("backup", "new.zip", ok=False)
    assert "No such file" in saved.cli("backup", "nowhere/new.zip", ok=False)
    assert not stack.data.exists()


def test_services_refuse_a_restore_that_was_cut_off(saved, project, broker):
    async def drop_the_last_stream():
        async with await nats.connect(broker.url) as client:
            await client.jetstream().delete_stream(streams.DEFINITIONS)

    stack = project(PROJECT)
    stack.cli("restore", saved.file, "--nats", broker.url)
    asyncio.run(drop_the_last_stream())
    assert stack.serve("runner", broker).wait(30) == 78
    assert "restore again" in stack.output()
