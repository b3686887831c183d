"""What a project's own tools use: the client and `export`."""

import asyncio
import json

import pytest

from tests.harness.projects import PROJECT
from tests.harness.stack import ADMIN_TOKEN
from tests.harness.waiting import free_port
from tidegate.client import ApiError, AsyncClient, Client


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(PROJECT, {"SHOP_KEY": "value-of-the-secret"}).up()


def test_the_client_starts_follows_and_reads(stack):
    with Client(stack.url, ADMIN_TOKEN) as client:
        started = client.start("good", {"someName": "b"})
        trigger = client.trigger(started, wait=30)
        assert (trigger.status, trigger.kind) == ("SUCCESS", "manual")
        assert client.run(trigger.runs[0].run_id).triggers[0].id == started
        client.trigger(sent := stack.send("good", {"n": 1}), wait=30)
        assert json.loads(client.payload(sent)) == {"n": 1}
        assert [found.id for found in client.triggers(flow="good", limit="1")] == [sent, started]
        assert [found.name for found in client.flows()] == ["good", "nightly"]

        position, first = next(client.events(types=["TriggerReceived"], after="0"))
        _, second = next(client.events(types=["TriggerReceived"], after=position))
        assert [event["data"]["triggerId"] for event in (first, second)] == [started, sent]


def test_the_clients_errors_carry_the_status(stack):
    nowhere = f"http://127.0.0.1:{free_port()}"
    for url, token, status in ((stack.url, "wrong", 401), (nowhere, ADMIN_TOKEN, 0)):
        with Client(url, token) as client:
            for results in (client.flows(), client.events()):
                with pytest.raises(ApiError) as error:
                    next(results)
                assert error.value.status == status


async def test_the_async_client_starts_lists_and_raises_as_the_other_does(stack):
    async with AsyncClient(stack.url, ADMIN_TOKEN) as client:
        started = await asyncio.gather(*(client.start("good") for _ in range(3)))
        assert [(await client.trigger(one, wait=30)).status for one in started] == ["SUCCESS"] * 3
        listed = [found.id async for found in client.triggers(flow="good", limit="2")]
        assert set(listed[:3]) == set(started)
        async for _, event in client.events(types=["TriggerReceived"], after="0"):
            if event["data"]["triggerId"] in started:
                break
    nowhere = f"http://127.0.0.1:{free_port()}"
    for url, token, status in ((stack.url, "wrong", 401), (nowhere, ADMIN_TOKEN, 0)):
        async with AsyncClient(url, token) as client:
            for call in (client.usage(), anext(client.flows()), anext(client.events())):
                with pytest.raises(ApiError) as error:
                    await call
                assert error.value.status == status


def test_an_export_applies_with_no_change_and_holds_no_secret(stack):
    edit = {"steps": [{"command": ["true"]}], "description": "made through the API"}
    assert stack.admin("PUT", "flows/edited", json=edit).is_success
    before = stack.get("webhooks"), stack.get("flows/nightly")["url"]
    exported = stack.cli("export")
    assert "made through the API" in exported and "SHOP_KEY" in exported
    assert "literal-" not in exported and "value-of-the-secret" not in exported
    assert "No changes" in stack.apply(exported)
    assert (stack.get("webhooks"), stack.get("flows/nightly")["url"]) == before
    with Client(stack.url, "literal-reader-token") as reader:
        assert list(reader.flows()) == []
