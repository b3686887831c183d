"""A whole flow against a server that is hard to please."""

import time

import pytest

from tests.harness.receiver import BASIC, TokenApi, receiver
from tests.harness.stack import flow
from tests.harness.waiting import until


@pytest.fixture(scope="module")
def site(module_project):
    with receiver() as erp:
        yield project_for(erp, module_project).up(), erp


def project_for(erp, module_project):
    def sending(name, auth):
        http = f'{{ url = "{erp.url}/orders", auth = {{ {auth} }} }}'
        retry = 'retry = { attempts = 3, delay = "10ms", max_delay = "20ms" }'
        return flow(name, retry, steps=f'[{{ http = {http} }}, {{ python = "tell:tell" }}]')

    toml = '[variables]\nkey = { type = "secret", env = "KEY" }\n'
    toml += sending("basic", 'user = "app", password = "${key}"')
    toml += sending("limited", 'user = "${key}", password = "X"')
    grant = f'token_url = "{erp.url}/token", client_id = "app", client_secret = "${{key}}"'
    stack = module_project(toml + sending("oauth", grant), {"KEY": "the-secret", "no_proxy": "*"})
    (stack.folder / "tell.py").write_text(
        "def tell(ctx):\n    print(ctx.results[0].text())\n"
        "    raise ValueError(ctx.results[0].body)"
    )
    return stack


@pytest.mark.parametrize(("name", "scheme"), [("basic", "Basic"), ("oauth", "Bearer")])
def test_a_credential_that_a_server_echoes_is_stored_nowhere(site, name, scheme):
    def echo(request):
        if request.path == "/token":
            return api(request)
        return next(statuses, 200), {}, f"got {request.headers['Authorization']}".encode()

    stack, erp = site
    api, statuses, erp.answer = TokenApi(), iter([500]), echo
    trigger = stack.send(name)
    until(lambda: not stack.get(f"flows/{name}")["active"])
    assert stack.settled(trigger)["lastError"].endswith(f"ValueError: b'got {scheme} ***'")
    assert stack.messages(trigger).count(f"got {scheme} ***") == 3
    for path in filter(lambda path: path.is_file(), stack.folder.rglob("*")):
        assert not any(s.encode() in path.read_bytes() for s in (BASIC[:-1], "Issued-Token")), path


def test_the_next_attempt_waits_for_retry_after(site):
    def limited(_request):
        times.append(time.time())
        return 429, {"Retry-After": "1"}, b""

    stack, erp = site
    times, erp.answer = [], limited
    trigger = stack.send("limited")
    until(lambda: len(times) >= 2)
    assert times[1] - times[0] >= 1
    assert stack.get(f"triggers/{trigger}")["lastError"].endswith("asks for a wait of 1 s")
