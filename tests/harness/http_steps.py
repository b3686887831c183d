"""Runs HTTP steps in the test's own process, with a secret named `key`."""

import contextlib

from tests.harness.contexts import context
from tidegate.steps.http import http_request, http_step
from tidegate.steps.http.connections import Connections
from tidegate.steps.http.oauth import Tokens
from tidegate.steps.scope import Scope
from tidegate.steps.values import Value


def prepared(variables=None, from_caller=(), body=b"", content_type=""):
    ctx = context({"key": "the-secret", **(variables or {})}, body, content_type)
    scope = Scope(ctx, {"key": Value("secret", "the-secret", secret=True)})
    scope.from_caller.update(from_caller)
    return ctx, scope


def build(http, **variables):
    return http_request.build(http, "t1-orders-1", *prepared(variables))


@contextlib.asynccontextmanager
async def worker(environment=None, **parts):
    """Gives a function that runs a step. Its calls share connections and tokens."""
    client = http_step.Client(Connections(environment or {}), Tokens())._replace(**parts)

    async def run(http, **cycle):
        return await http_step.run(http, "t1-orders-1", *prepared(**cycle), client=client)

    try:
        yield run
    finally:
        await client.connections.close()


async def send(http, body=b"", environment=None):
    async with worker(environment) as run:
        return await run(http, body=body)
