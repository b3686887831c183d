from pathlib import Path

import httpx

from tidegate import testing

PROJECT = Path(__file__).parent


def test_it_reads_on_from_its_cursor(monkeypatch):
    def get(url, params):
        number = params["after"] + 1
        page = {"orders": [{"id": number}], "cursor": number, "more": number < 7}
        return httpx.Response(200, json=page, request=httpx.Request("GET", url))

    monkeypatch.setattr(httpx, "get", get)
    run = testing.run_flow("poll", PROJECT, state={"cursor": 5})
    assert run.emitted == [("new_order", {"id": 6}), ("new_order", {"id": 7})]
    assert run.state == {"cursor": 7}
