"""The queue service's policies: with a given clock, and end to end with short periods."""

import asyncio
import contextlib
import io
import shutil
from datetime import UTC, datetime, timedelta

import nats
import pytest

from tests.harness.brokers import on_broker, stored_events
from tests.harness.stack import DESCRIBE, flow, url_flow
from tests.harness.waiting import until
from tidegate.store import streams
from tidegate.store.errors import Conflict, Unavailable
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.objects import Objects
from tidegate.store.open_pauses import OpenPauses
from tidegate_queue import history, payloads
from tidegate_queue.stray_objects import StrayObjects

DAY = timedelta(days=1)
LARGE = b" " * 100_000
HOOK = '[webhooks.a]\npath = "a"\npublic = true\n'


def run_policies(url, days, *policies, fail_at=None):
    """Two replicas at once, on a later day. The first may die at its nth write."""

    async def replica(dies):
        client, log, writes = await nats.connect(url), Log("queue"), []
        await log.attach(client)

        def mortal(write):
            async def call(*arguments, **options):
                writes.append(write)
                if len(writes) == dies:
                    raise Unavailable("killed")
                return await write(*arguments, **options)

            return call

        log.purge, log.append = mortal(log.purge), mortal(log.append)
        live = LiveCatalog(log)
        await live.catch_up()
        try:
            for policy in policies:
                await policy.run_once(log, live, datetime.now(UTC) + days * DAY)
        except Unavailable as error:
            assert str(error) == "killed"
        objects = await log.counts(streams.bucket_stream(streams.PAYLOAD_BUCKET), "$O.*.M.>")
        await client.close()
        return len(objects)

    async def both():
        return min(await asyncio.gather(*map(replica, [fail_at] if fail_at else [None, None])))

    return asyncio.run(both())


def everything(stack):
    lists = {
        route: stack.get(route, limit=1000)["items"] for route in ("flows", "triggers", "runs")
    }
    for status in lists["flows"]:
        del status["nextRun"]
    return lists


def same_when_rebuilt(stack):
    before = everything(stack)
    shutil.rmtree(stack.data / "projection")
    until(lambda: stack.admin("GET", "triggers/none").status_code == 404)
    assert everything(stack) == before
    return {trigger["id"]: trigger["status"] for trigger in before["triggers"]}


@pytest.mark.timeout(200)
def test_retention_takes_only_what_is_finished_and_a_rebuild_agrees(project, broker):
    beat = f'[flows.beat]\nsteps = {DESCRIBE}\nschedule = {{ every = "1s", missed = "skip" }}\n'
    stack = project(
        flow("done")
        + flow("stuck")
        + flow("parks", 'on_error = "park"')
        + url_flow("later")
        + HOOK
        + beat
    )
    stack.serve_all(broker, services=("gateway", "runner"))
    small, large = stack.send("done", {"do": "talk"}), stack.send("done", content=b"{}" + LARGE)
    passed, stuck, dropped = (stack.send("stuck", s) for s in ({}, {"do": "fail"}, {}))
    parked, unparked = (stack.send("parks", content=b'{"do": "fail"}' + LARGE) for _ in "ab")
    unclaimed, gone = stack.send("a", content=LARGE), stack.send("a", content=LARGE)
    delayed, cancelled = (stack.called("later", delayMinutes=60, content=LARGE) for _ in "ab")
    for trigger in (large, stuck, unparked):
        stack.settled(trigger)
    stack.post("triggers/discard", json={"ids": [gone, unparked, cancelled, dropped]})
    until(
        lambda: (
            (
                datetime.now(UTC)
                - datetime.fromisoformat(stack.get(f"triggers/{small}")["receivedAt"])
            ).seconds
            >= 3
        )
    )
    scheduler = stack.serve("scheduler", broker)
    until(lambda: stack.get("flows/beat")["counts"]["SUCCESS"] >= 2)
    scheduler.terminate(), scheduler.wait()
    until(lambda: not any(stack.get("flows/beat")["counts"][s] for s in ("QUEUED", "RUNNING")))
    assert stack.get("flows/beat")["counts"]["SKIPPED"]
    before, last_runtime = same_when_rebuilt(stack), stack.get("flows/beat")["lastRuntime"]

    def payload(trigger):
        return stack.admin("GET", f"triggers/{trigger}/payload").status_code

    assert run_policies(broker.url, 29, payloads, history) == 7
    for write in range(1, 8):
        run_policies(broker.url, 31, payloads, history, fail_at=write)
    assert run_policies(broker.url, 31, payloads, history) == 4
    assert same_when_rebuilt(stack) == before
    assert {payload(t) for t in (small, large, passed, unparked, cancelled)} == {410}
    assert {payload(t) for t in (stuck, parked, unclaimed, delayed)} == {200}
    refused = stack.admin("POST", "triggers/replay", json={"ids": [large]})
    assert (refused.status_code, refused.json()["detail"]) == (
        410,
        "Failed to read file from storage: it is past `payload_retention`",
    )

    async def lose_to_rivals_that_are_never_stored(log):
        append, live = log.append, LiveCatalog(log)

        async def contested(subject, event, after=None):
            if after is not None:
                raise Conflict
            return await append(subject, event)

        log.append = contested
        await history.run_once(log, live, datetime.now(UTC) + 91 * DAY)

    with_log(broker.url, lose_to_rivals_that_are_never_stored)
    assert stored_events(broker.url, "TIDEGATE_RUNS", "RunFinished")
    for write in range(1, 8):
        run_policies(broker.url, 91, payloads, history, fail_at=write)
    run_policies(broker.url, 91, payloads, history)
    left = {stuck: "QUEUED", parked: "ERROR", unclaimed: "QUEUED", delayed: "SCHEDULED"}
    assert same_when_rebuilt(stack) == left | {dropped: "SKIPPED", gone: "SKIPPED"}
    assert not stack.get("runs")["items"]
    assert not stored_events(broker.url, "TIDEGATE_RUNS", "RunFinished")
    assert not stack.get("flows/stuck")["active"]

    assert stack.settled(new := stack.send("done"))["status"] == "SUCCESS"
    assert [start["id"] for start in stack.journal("start", flow="done")] == [small, large, new]
    (replay,) = stack.post("triggers/replay", json={"ids": [parked]})["items"][0]["triggerIds"]
    assert stack.settled(replay)["size"] > len(LARGE)
    count = len(stack.journal(flow="beat"))
    stack.serve("scheduler", broker)
    seen = until(lambda: stack.journal(flow="beat")[count:])[0]
    assert datetime.fromisoformat(seen["props"]["prop_lastruntime"]) == datetime.fromisoformat(
        last_runtime
    )


def with_log(url, act):
    async def connected():
        client, log = await nats.connect(url), Log("test")
        await log.attach(client)
        try:
            return await act(log)
        finally:
            await client.close()

    return asyncio.run(connected())


def uploads(url):
    bucket = streams.bucket_stream(streams.PAYLOAD_BUCKET)
    return len(with_log(url, lambda log: log.counts(bucket, "$O.*.C.>")))


class Strays:
    def __init__(self, folder):
        self.folder = folder

    async def run_once(self, log, live, now):
        with contextlib.closing(OpenPauses(log, self.folder)) as paused:
            await StrayObjects(streams.PAYLOAD_BUCKET, paused).run_once(log, live, now)


def test_bodies_that_no_trigger_names_are_dropped_when_old(project, broker, tmp_path):
    stack = project(flow("parks", 'on_error = "park"') + url_flow("later") + HOOK)
    stack.serve_all(broker, services=("gateway", "runner"))
    parked = stack.settled(stack.send("parks", content=b'{"do": "fail"}' + LARGE))["id"]
    waiting = stack.send("a", content=LARGE)
    delayed = stack.called("later", delayMinutes=60, content=LARGE)

    async def leak(log):
        await Objects(log).put("never_stored", io.BytesIO(LARGE))
        await log.store(f"$O.{streams.PAYLOAD_BUCKET}.C.broken_off", LARGE)

    with_log(broker.url, leak)
    run_policies(broker.url, 29, payloads, Strays(tmp_path))
    assert uploads(broker.url) == 5
    run_policies(broker.url, 31, payloads, Strays(tmp_path))
    assert uploads(broker.url) == 3
    for trigger in (parked, waiting, delayed):
        assert stack.admin("GET", f"triggers/{trigger}/payload").content.endswith(LARGE)


def test_a_refused_replay_leaves_no_body_behind(project):
    stack = project(flow("done") + HOOK).up("--max-store", "4MiB")
    trigger = stack.settled(stack.send("done", content=b"{}" + LARGE))["id"]
    for size in (60_000, 2000, 0):
        while stack.http.post("/hooks/a", content=b" " * size).status_code == 200:
            pass
    assert stack.admin("POST", "triggers/replay", json={"ids": [trigger]}).status_code == 503
    assert uploads(stack.nats) == 1


def test_a_rebuild_agrees_about_what_a_removed_flow_had_parked(project, broker):
    parks = flow("parks", 'on_error = "park"')
    stack = project(parks)
    stack.serve_all(broker, services=("gateway", "runner"))
    bodies = [b'{"do": "fail"}' + LARGE] * 2
    left, discarded = (stack.settled(stack.send("parks", content=b))["id"] for b in bodies)
    stack.apply("", "--discard-waiting", "--force")
    stack.apply(parks)
    assert "Discarded: 1" in stack.cli("discard", discarded)
    assert stack.get(f"triggers/{discarded}")["status"] == "SKIPPED"
    assert run_policies(broker.url, 31, payloads, history) == 0
    until(lambda: stack.get(f"triggers/{left}")["status"] == "SKIPPED")
    assert same_when_rebuilt(stack) == {left: "SKIPPED", discarded: "SKIPPED"}


def test_a_policy_that_keeps_failing_warns_once(project, broker):
    stack = project()
    stack.serve_all(broker, services=("gateway", "queue"))

    # The broker refuses a dedupe window that is longer than the stream's own age limit.
    async def limit_age(log):
        js = log.client.jetstream()
        config = (await js.stream_info(streams.TRIGGERS)).config
        await js.update_stream(config.evolve(max_age=(2 * DAY).total_seconds()))

    with_log(broker.url, limit_age)
    stack.apply('[policies]\ndedupe_window = "3d"')
    until(lambda: "cannot apply the policy dedupe_window" in stack.output())
    # The doctor hears only of a trouble that has lasted for several tries.
    until(lambda: "cannot apply the policy dedupe_window" in stack.findings())
    assert stack.output().count("cannot apply the policy dedupe_window") == 1


def test_all_five_policies_end_to_end_with_short_periods(project):
    policies = (
        '[policies]\npayload_retention = "1s"\nhistory_retention = "8s"\ndedupe_window = "1s"\n'
    )
    policies += 'unattached = "7s"\ninactive = "1s"\ndelete_after = "1s"\n'
    stack = project(policies).up()
    toml = (
        policies
        + flow("busy", webhook='dedupe = "json:id"')
        + flow("paused")
        + HOOK
        + "[webhooks.empty]\n"
    )
    stack.apply(toml)
    held, trigger = stack.send("a"), stack.send("busy", {"id": 1})
    stack.post("flows/paused/deactivate")

    until(lambda: stack.admin("GET", f"triggers/{trigger}/payload").status_code == 410)
    assert stack.get(f"triggers/{trigger}")["status"] == "SUCCESS"
    until(lambda: stack.admin("GET", f"triggers/{trigger}").status_code == 404)
    until(lambda: stack.admin("GET", "webhooks/empty").status_code == 404)
    assert [stack.http.post(f"/hooks/{hook}").status_code for hook in ("a", "paused")] == [410, 410]
    assert "no flow has been attached" in stack.get("webhooks/a")["reason"]
    kinds = {event["type"] for event in stored_events(stack.nats, "TIDEGATE_DEFINITIONS")}
    assert {"WebhookDeactivated", "WebhookDeleted"} <= kinds

    stack.post("flows/paused/activate")
    late = '[flows.{0}]\nwebhook = "{0}"\nsteps = [{{ python = "scripted:step" }}]\n'
    stack.apply(toml + late.format("a") + late.format("empty"))
    until(lambda: stack.journal("end", id=held))
    for hook in ("a", "paused", "busy"):
        assert stack.settled(stack.send(hook, {"id": 1}))["status"] == "SUCCESS"


def test_the_default_dedupe_window_covers_the_senders_in_use(project):
    secret = '[variables]\ns = { type = "secret", env = "S" }\n'
    stripe = flow("pay", webhook='verify = { scheme = "stripe", secret = "${s}" }')
    stack = project(secret + flow("orders"), {"S": "whsec_test"}).up()

    def days():
        info = on_broker(stack.nats, lambda js: js.stream_info(streams.TRIGGERS))
        return info.config.duplicate_window / 86400

    assert days() == 1
    stack.apply(secret + flow("orders") + stripe)
    until(lambda: days() == 4)
    stack.apply('[policies]\ndedupe_window = "12h"\n' + secret + flow("orders") + stripe)
    until(lambda: days() == 0.5)
