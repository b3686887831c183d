"""What a project's own code and tools use: `testing`, the client and the schemas."""

import json
import re
import tomllib

import jsonschema
import pytest

from tests.harness import ROOT
from tests.harness.projects import PROJECT
from tidegate import testing
from tidegate.client import ApiError, Client
from tidegate.model import cloudevents, json_schemas
from tidegate.project import project_file

FILES = {"project": "tidegate.schema", "events": "events.schema", "asyncapi": "asyncapi"}
DOCUMENTS = [path.read_text() for path in sorted(ROOT.glob("examples/*/tidegate.toml"))] + [
    block
    for page in sorted(ROOT.glob("docs/**/*.md"))
    for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
]


def test_a_step_runs_with_no_broker():
    def read(ctx):
        ctx.on_commit(lambda: ctx.log("committed"))
        trigger = ctx.trigger
        return trigger.json()["n"], trigger.headers["x-shop"], trigger.query["q"], ctx.attempt

    async def answer(ctx):
        ctx.warn(ctx.variables["currency"])
        ctx.respond(status=201, body={"n": ctx.results[0][0]})

    given = {"headers": {"X-Shop": "a"}, "query": {"q": "b c"}, "variables": {"currency": "EUR"}}
    result = testing.run(read, answer, json={"n": 7}, attempt=2, **given)
    assert (result.status, result.log, result.error) == ("WARNING", ["EUR", "committed"], None)
    assert result.results == [(7, "a", "b c", 2), None]
    assert (result.response.status, json.loads(result.response.body)) == (201, {"n": 7})


def test_a_failing_step_rolls_back_latest_first():
    def step(ctx):
        ctx.on_commit(lambda: ctx.log("committed"))
        ctx.on_rollback(lambda: ctx.log("first"))
        ctx.on_rollback(lambda: 1 / 0)
        ctx.on_rollback(lambda: ctx.log("last"))
        raise KeyError(ctx.trigger.text())

    result = testing.run(step, body="é")
    assert (result.status, result.error.args) == ("ERROR", ("é",))
    last, failure, first = result.log
    assert (last, first) == ("last", "first") and "ZeroDivisionError" in failure


def test_a_test_can_fail_from_a_step_or_a_rollback():
    def rolls_back(ctx):
        ctx.on_rollback(lambda: pytest.fail("from the rollback"))
        raise KeyError

    for step in (rolls_back, lambda ctx: pytest.fail("from the step")):
        with pytest.raises(pytest.fail.Exception, match="from the"):
            testing.run(step)


def test_uploads_last_for_the_cycle():
    def step(ctx):
        path = ctx.trigger.files["list"]
        return path, path.read_bytes(), ctx.trigger.form["shop"]

    result = testing.run(step, form={"shop": "a"}, files={"list": ("rows.csv", b"1,2")})
    ((path, content, shop),) = result.results
    assert (result.status, path.name, content, shop) == ("SUCCESS", "rows.csv", b"1,2", "a")
    assert not path.exists()


@pytest.mark.parametrize("which", FILES)
def test_the_published_schemas_are_current(which):
    path = f"docs/schemas/{FILES[which]}.json"
    generated = json.loads(json.dumps(getattr(json_schemas, which)()))
    assert json.loads((ROOT / path).read_text()) == generated, f"tidegate schema {which} > {path}"


def test_every_event_has_a_channel():
    listed = {kind for kinds in json_schemas.CHANNELS.values() for kind in kinds}
    assert listed == {kind.__name__ for kind in cloudevents.event_types()}


def test_the_examples_and_docs_fit_the_project_schema_and_survive_rendering():
    jsonschema.Draft202012Validator.check_schema(schema := json_schemas.project())
    for text in (*DOCUMENTS, PROJECT):
        # JSON has no dates, so TOML's are checked as text.
        document = json.loads(json.dumps(tomllib.loads(text), default=str))
        jsonschema.Draft202012Validator(schema).validate(document)
        project = project_file.parse(text)
        assert project_file.parse(project_file.render(project)) == project


@pytest.mark.parametrize(
    "wrong",
    [
        "[flows.a]",
        "[flows.a]\nsteps = []\nautoCommit = true",
        "[flows.a]\nsteps = []\non_error = 'ignore'",
        "[webhooks.a]\nlanes = 0",
        "[webhook.a]",
    ],
)
def test_the_project_schema_refuses(wrong):
    assert not jsonschema.Draft202012Validator(json_schemas.project()).is_valid(
        tomllib.loads(wrong)
    )


def test_a_malformed_address_is_named():
    with pytest.raises(ApiError, match="localhost:80a is not a gateway's address"):
        Client("http://localhost:80a", "token")


def test_a_step_is_tested_with_a_batch():
    def skus(ctx):
        return [trigger.json() for trigger in ctx.triggers], ctx.trigger.json()

    assert testing.run(skus, batch=[1, 2, 3]).results == [([1, 2, 3], 3)]
    assert testing.run(skus, json=1).results == [([1], 1)]
