"""The parts of the command that need no broker."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.stack import TIDEGATE
from tests.harness.waiting import until
from tidegate.basics.errors import Invalid
from tidegate.project import local_values, origins, project_file, selectors
from tidegate.project.secrets import Secrets
from tidegate_cli import progress, starter, step_code
from tidegate_cli.up.saved_changes import cut_short


def tidegate(*arguments, **options):
    command = [*TIDEGATE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.mark.parametrize("example", starter.examples())
def test_each_example_starts_a_project_with_a_test_and_its_secrets(tmp_path, example):
    assert tmp_path / f"test_{example}.py" in starter.write(tmp_path, example)
    assert local_values.warnings(step_code.checked_project(tmp_path), Secrets(tmp_path)) == []


def test_init_changes_no_file_that_is_there(tmp_path):
    own = dict.fromkeys((".env", ".gitignore", "README.md"), "mine")
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    starter.write(tmp_path, "shopify_to_erp")
    assert {name: (tmp_path / name).read_text() for name in own} == own


def test_init_keeps_its_secrets_out_of_git(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    starter.write(tmp_path, "shopify_to_erp")
    assert (tmp_path / ".gitignore").read_text().split() == ["mine", ".env"]


def test_a_flag_takes_no_value_in_the_help():
    shown = tidegate("up", "--help")
    assert "--watch" in shown and "bool" not in shown.lower()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("se", ["send", "serve"]), ("send h", ["hello"]), ("try --tr", ["--trigger"])],
)
def test_the_shell_completes_commands_flags_and_names(tmp_path, typed, offered):
    starter.write(tmp_path, "hello")
    asked = {"COMP_WORDS": f"tidegate {typed}", "COMP_CWORD": str(len(typed.split()))}
    env = os.environ | asked | {"_TIDEGATE_COMPLETE": "complete_bash"}
    assert sorted(tidegate(env=env, cwd=tmp_path).split()) == offered


def test_a_long_command_says_how_far_it_is(capsys):
    with progress.shown("Replaying", 200, every=0.01) as advance:
        advance(50)
        until(lambda: "Replaying: 25% after" in capsys.readouterr().err)


WHOLE = b'[flows.f]\nwebhook = "w"\n\n[[flows.f.steps]]\npython = "a:b"\n'


@given(st.integers(0, len(WHOLE) - 2))
def test_every_start_of_a_file_looks_half_saved(length):
    for saved in (WHOLE, WHOLE.replace(b'"w"', b'"v"')):
        assert cut_short({b"f": WHOLE}, {b"f": saved[:length]}) == ["f"]


@pytest.mark.parametrize(
    "saved",
    [
        WHOLE + b"x\n",
        WHOLE.replace(b"a:b", b"a"),
        WHOLE.strip(),
        WHOLE.replace(b'webhook = "w"', b""),
    ],
)
def test_an_edit_does_not(saved):
    assert cut_short({b"f": WHOLE}, {b"f": saved}) == []


PARTS = st.lists(st.text('a", []\\', min_size=1, max_size=4), min_size=2, max_size=2)


@given(PARTS, PARTS)
def test_keys_of_several_parts_are_alike_only_if_each_part_is(one, other):
    assert (selectors.joined(one) == selectors.joined(other)) == (one == other)
    assert selectors.typed_key(selectors.joined(one), 2) == selectors.joined(one)


@given(st.text())
def test_an_origin_is_refused_or_fit_for_a_header(text):
    try:
        origin = origins.as_browsers_send(f"https://{text}")
    except ValueError:
        return
    assert origin.isascii() and origin.isprintable()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('cors = ["shop.example.com"]', "must be like"),
        ('cors = ["https://shop.example.com/cart"]', "with no path"),
        ('methods = ["PSOT"]', 'mean "POST"'),
        ("key = []", "1 to 10"),
        ('dedupe = ["json:a", "jsno:b"]', 'mean "json"'),
    ],
)
def test_a_wrong_webhook_option_is_named(line, cause):
    with pytest.raises(Invalid, match=cause):
        project_file.parse(f"[webhooks.w]\n{line}")


def test_an_async_steps_queries_stay_within_a_django_tests_transaction():
    script = """
import django
from django.conf import settings
from tidegate import testing

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": database})
django.setup()
from asgiref.sync import sync_to_async
from django.db import connection, transaction

async def step(ctx):
    return await sync_to_async(lambda: connection.in_atomic_block)()

with transaction.atomic():
    print(testing.run(step).results)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[True]\n"


def test_try_hides_a_secret_that_a_step_hands_to_another_flow(tmp_path):
    (tmp_path / "own.py").write_text("def read(ctx):\n    return ctx.variables['key']\n")
    (tmp_path / "tidegate.toml").write_text(
        '[flows.child]\nvariables.v = {}\nsteps = [{ command = ["true"] }]\n'
        '[flows.f]\nvariables.key = { type = "secret", env = "KEY" }\nsteps = ['
        '{ name = "a", python = "own:read" }, { flow = "child", variables.v = "${steps.a}" }]\n'
    )
    said = tidegate("try", "f", tmp_path, "--set", "key=hunter2-hunter2")
    assert 'Would start "child": {"v":"***"}' in said
