"""What an apply keeps of edits, tokens and addresses. No broker is needed."""

from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tidegate.model import affected, changes, objections
from tidegate.model.catalog import Catalog
from tidegate.model.catalog_fold import evolve
from tidegate.model.changes import NeedsConsent
from tidegate.model.events import WebhookDeleted
from tidegate.model.merge import merge
from tidegate.project import project_file, tokens
from tidegate.project.definitions import Schedule, Variable, digest

NOW = datetime(2026, 1, 1, tzinfo=UTC)
FILED = tokens.hashed(b"filed")


def flow(*lines, name="a"):
    return f'[flows.{name}]\nsteps = [{{ python = "a:b" }}]\n' + "\n".join(lines) + "\n"


class History:
    def __init__(self, toml):
        self.catalog = Catalog()
        self.apply(toml)

    def add(self, event):
        event = msgspec.json.decode(msgspec.json.encode(event), type=type(event))
        self.catalog = evolve(self.catalog, event, self.catalog.revision + 1)

    def write(self, wanted, **more):
        backlog = affected.QueueState(0, (), {name: {} for name in self.catalog.flows})
        event = changes.decide(self.catalog, wanted, backlog, NOW, force=True, discard_waiting=True)
        self.add(replace(event, **more))

    def apply(self, toml, force=False):
        wanted, filed, file = merge(self.catalog, project_file.parse(toml), force)
        self.write(wanted, by="file", filed=filed, file=file)
        assert digest(self.catalog.file) == digest(project_file.parse(toml))

    def edit(self, table="flows", name="a", **fields):
        project = self.catalog.project
        named = getattr(project, table)
        self.write(replace(project, **{table: named | {name: replace(named[name], **fields)}}))

    def rotate(self, token):
        self.edit(url_trigger=replace(self.flow.url_trigger, token=token))

    @property
    def flow(self):
        return self.catalog.flows["a"].definition


def test_changes_to_different_keys_merge_at_any_depth_and_again_and_again():
    history = History(flow('schedule.every = "1h"', "variables.x.default = 'one'"))
    variables = history.flow.variables | {"y": Variable()}
    history.edit(schedule=Schedule(every="2h"), variables=variables)
    for missed in ("skip", "all"):
        schedule = f'schedule = {{ every = "1h", missed = "{missed}" }}'
        history.apply(flow(schedule, f"variables.x.default = '{missed}'"))
        assert history.flow.schedule == Schedule(every="2h", missed=missed)
        assert history.flow.variables == {"x": Variable(default=missed), "y": Variable()}


def test_force_wins_only_the_keys_that_clash():
    history = History(flow('max_runtime = "1m"'))
    history.edit(max_runtime="2m", description="edited")
    with pytest.raises(NeedsConsent, match=r"flows\.a\.max_runtime changed both"):
        history.apply(flow('max_runtime = "3m"'))
    history.apply(flow('max_runtime = "3m"'), force=True)
    assert (history.flow.max_runtime, history.flow.description) == ("3m", "edited")


def test_keys_that_are_invalid_together_clash():
    history = History("[webhooks.in]\n" + flow('webhook = "in"'))
    history.edit(mapping={"x": "body"}, variables={"x": Variable()})
    with pytest.raises(NeedsConsent, match="does not go with edits"):
        history.apply(flow())
    history.apply(flow(), force=True)
    assert history.flow.mapping == {}


def test_one_and_true_are_different_defaults():
    history = History("[variables.x]\ntype = 'json'\ndefault = 1")
    history.apply("[variables.x]\ntype = 'json'\ndefault = true")
    assert history.catalog.variables["x"].default is True


GUARDED = 'url_trigger.token = "filed"'
FILES = [
    flow(GUARDED),
    flow(GUARDED, 'description = "new"'),
    flow(GUARDED, 'url_trigger.id = "chosen"'),
    flow(GUARDED, 'url_trigger.mode = "off"'),
    flow(),
    "",
]


@given(st.lists(st.sampled_from([*FILES, "rotate", "delete"]), max_size=12))
def test_no_order_of_applies_brings_a_token_back_or_changes_a_generated_id(actions):
    history = History(FILES[0])
    url_id, token = history.catalog.flows["a"].url_id, FILED
    for number, action in enumerate([*actions, "", FILES[0]]):
        if action == "delete":
            history.write(replace(history.catalog.project, flows={}))
        elif action != "rotate":
            history.apply(action, force=True)
        if "a" in history.catalog.flows and history.flow.url_trigger:
            if action == "rotate":
                history.rotate(token := tokens.hashed(bytes([number])))
            assert history.flow.url_trigger.token == token
            assert history.catalog.flows["a"].url_id == (history.flow.url_trigger.id or url_id)
    stored = msgspec.msgpack.encode(history.catalog)
    assert msgspec.msgpack.decode(stored, type=Catalog) == history.catalog


def test_a_new_token_in_the_file_replaces_a_rotated_one_with_consent():
    history = History(FILES[0])
    history.rotate(tokens.hashed(b"rotated"))
    history.apply(FILES[1])
    with pytest.raises(NeedsConsent, match=r"url_trigger\.token"):
        history.apply(flow('url_trigger.token = "newer"'))
    history.apply(flow('url_trigger.token = "newer"'), force=True)
    assert history.flow.url_trigger.token == tokens.hashed(b"newer")


def test_a_rotation_follows_a_chosen_path_through_renames_and_no_other_webhook():
    toml = '[webhooks.other]\ntoken = "filed"\n[webhooks.{}]\npath = "in"\ntoken = "filed"'
    history = History(toml.format("a"))
    for old, new in ("ab", "ba"):
        history.edit("webhooks", old, token=tokens.hashed(old.encode()))
        history.apply(toml.format(new))
        found = {name: hook.token for name, hook in history.catalog.project.webhooks.items()}
        assert found == {"other": FILED, new: tokens.hashed(old.encode())}


def test_a_webhook_gets_its_path_and_token_back():
    toml = '[webhooks.in]\ntoken = "filed"\n'
    history = History(toml)
    history.edit("webhooks", "in", token=tokens.hashed(b"rotated"))
    before = history.catalog.webhooks["in"]
    history.apply(toml + 'path = "chosen"')
    history.apply(toml)
    history.add(WebhookDeleted("in", before.id))
    history.apply(toml + flow('webhook = "in"'))
    after = history.catalog.webhooks["in"]
    assert (after.path, after.definition) == (before.path, before.definition)


def test_a_deleted_webhook_comes_back_for_a_flow_that_waits_for_it():
    toml = '[webhooks.paid]\nkey = "json:id"\n'
    history = History(toml)
    history.add(WebhookDeleted("paid", history.catalog.webhooks["paid"].id))
    wait = '{ wait_for = { webhook = "paid", key = "1", timeout = "1h" } }'
    history.apply(f"{toml}[flows.a]\nsteps = [{wait}]")
    assert "paid" in history.catalog.webhooks


def test_a_generated_path_that_another_webhook_has_taken_over_stays_with_it():
    history = History("[webhooks.old]")
    path = history.catalog.webhooks["old"].path
    heir = f'[webhooks.new]\npath = "{path}"\npublic = true\n'
    history.apply(heir)
    history.apply(heir + "[webhooks.old]")
    assert history.catalog.webhooks_by_path[path].name == "new"
    assert len(history.catalog.webhooks_by_path) == 2


def test_a_flow_made_through_the_api_does_not_excuse_an_empty_file():
    history = History(flow())
    history.write(project_file.parse(flow() + flow(name="made")))
    empty = project_file.parse("")
    assert objections.foreign(history.catalog, empty, merge(history.catalog, empty, False).project)


@pytest.mark.parametrize(
    "renamed",
    [
        'webhooks.v = { token = "filed" }',
        'webhooks.v = { token = "filed", path = "elsewhere" }',
        'webhooks.v = { token = "filed" }\nwebhooks.w = { token = "another" }',
    ],
)
def test_a_revoked_token_does_not_return_under_a_new_name(renamed):
    history, rotated = History('webhooks.w = { token = "filed" }'), tokens.hashed(b"new")
    history.edit("webhooks", "w", token=rotated)
    for more in ("", '\ntimezone = "Europe/Berlin"'):
        history.apply(renamed + more, force=True)
        assert history.catalog.webhooks["v"].definition.token == rotated
