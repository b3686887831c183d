"""Step names, values and conditions: what `check` refuses, and what a cycle makes of them."""

import tomllib
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.harness.http_steps import prepared
from tidegate.basics.errors import Invalid
from tidegate.project import checks, conversion, wake_times
from tidegate.project.definitions import Flow, Http, Project, Step
from tidegate.steps.errors import BadInput
from tidegate.steps.http import http_request
from tidegate_cli import step_code

HOOKS = """[variables]
key = { type = "secret", env = "KEY" }
[webhooks.plain]
[webhooks.keyed]
key = "json:order"
"""
PYTHON = '{ name = "a", python = "shop:a" }'


def wait_for(webhook="keyed", key="${trigger.id}", timeout="1d"):
    return f'{{ wait_for = {{ webhook = "{webhook}", key = "{key}", timeout = "{timeout}" }} }}'


@pytest.mark.parametrize(
    ("steps", "more", "fault"),
    [
        (f"{PYTHON}, {PYTHON}", "", 'steps[1].name: "a" is already taken'),
        (
            '{ python = "a:b" }, { python = "a:b" }, { name = "a:b #2", command = ["x"] }',
            "",
            "already taken",
        ),
        ('{ name = " a", python = "shop:a" }', "", "no space at either end"),
        (f'{{ command = ["x", "${{steps.a}}"] }}, {PYTHON}', "", '"a" has not run by then'),
        (f'{PYTHON}, {{ command = ["x", "${{steps.b}}"] }}', "", 'no step with the name "b"'),
        ('{ command = ["x", "${trigger.jsno.a}"] }', "", 'did you mean "json"?'),
        ('{ command = ["x", "${trigger.json..a}"] }', "", "needs a path"),
        ('{ command = ["x", "${trigger.headers.Authorization}"] }', "", "never stored"),
        ('{ name = "a", http.url = "http://x" }', 'result = "${steps.a.id}"', 'no part "id"'),
        ('{ name = "a", command = ["x"] }', 'result = "${steps.a}"', "has no result"),
        (PYTHON, 'result = { k = "${key}" }', "result: cannot hold a secret"),
        ('{ python = "s:a", if = "${trigger.json.n} > 1" }', "", 'takes one "${...}"'),
        ('{ python = "s:a", if = "${trigger.json.n == 5}" }', "", 'work "==" out in a Python step'),
        ('{ python = "s:a", if = "${trigger.json.a or b}" }', "", "takes only a path"),
        ('{ python = "s:a", if = "${a.json}" }', "", 'a path starts with "trigger."'),
        ('{ python = "s:a", unless = "${nothing}" }', "", 'no variable "nothing"'),
        ('{ python = "s:a", once = true }', "", "call ctx.once"),
        ('{ command = ["x"], args = { a = 1 } }', "", "go with a python step"),
        ('{ sleep = "soon" }', "", "neither a duration"),
        ('{ sleep = "367d" }', "", "more than 366 days"),
        (wait_for("plain"), "", 'the webhook "plain" needs a `key`'),
        (wait_for("keyd"), "", 'did you mean "keyed"?'),
        (wait_for(key="json:order"), "", "not a selector"),
        (wait_for(timeout="3"), "", "neither a duration"),
        (
            '{ http = { url = "${trigger.json.to}", body = "${key}" } }',
            "",
            "allow_hosts: is needed",
        ),
    ],
)
def test_check_refuses(steps, more, fault):
    document = tomllib.loads(f"{HOOKS}[flows.f]\nsteps = [{steps}]\n{more}")
    with pytest.raises(Invalid) as refusal:
        checks.check(conversion.convert(document, Project))
    assert fault in str(refusal.value)


def test_a_step_is_known_by_what_it_does_and_equal_ones_are_numbered():
    post, named = Step(http=Http("${erp}/a")), Step(name="shop:a", command=["x"])
    steps = [post, Step(python="shop:a"), post, named, Step(sleep="7d")]
    assert Flow(steps).identities == [
        "POST ${erp}/a",
        "shop:a #2",
        "POST ${erp}/a #2",
        "shop:a",
        "sleep 7d",
    ]


BODY = rb"""{"a": {"b.c": [1, 19.90, 0.0000001, 1e3, 12345678901234567890123]}, "path": "x/y z",
    "no": null, "zero": 0.0, "none": [], "said": "false", "nested": "${key}"}"""


def scope_of(body=BODY):
    return prepared(body=body, content_type="application/json")


def test_values_keep_their_digits_and_are_fitted_to_their_place():
    body = {
        "n": r"${trigger.json.a.b\.c}",
        "text": "${trigger.json.nested}!",
        "no": "${trigger.json.no}",
    }
    request = http_request.build(Http("http://h/${trigger.json.path}", body=body), "k", *scope_of())
    assert str(request.url) == "http://h/x%2Fy%20z"
    assert request.body == (
        b'{"n":[1,19.90,0.0000001,1e3,12345678901234567890123],"text":"${key}!","no":null}'
    )
    assert scope_of()[1].value(r"trigger.json.a.b\.c[1]") == Decimal("19.90")


def test_a_host_from_the_trigger_counts_as_a_caller_s():
    request = http_request.build(Http("${trigger.json.to}"), "k", *scope_of(b'{"to": "http://h"}'))
    assert request.caller_chose_host


@pytest.mark.parametrize(
    ("path", "holds"),
    [("a", True), ("said", True), ("no", False), ("zero", False), ("none", False), ("x.y", False)],
)
def test_conditions(path, holds):
    assert scope_of()[1].holds(f"${{trigger.json.{path}}}") is holds


@pytest.mark.parametrize(
    ("body", "path", "error"),
    [
        (BODY, "none[0]", "is missing: there is no [0] in a list of 0"),
        (BODY, "no.x", 'is missing: there is no "x" in null'),
        (b"", "a", "is missing: the body is empty"),
        (b"<a/>", "a", "cannot be read: the body is not JSON"),
    ],
)
def test_a_value_that_is_not_there_is_named_and_not_retried(body, path, error):
    with pytest.raises(BadInput) as failure:
        scope_of(body)[1].value(f"trigger.json.{path}")
    assert str(failure.value).startswith(f"${{trigger.json.{path}}} {error}")


def test_a_condition_on_a_body_that_cannot_be_read_is_not_just_false():
    with pytest.raises(BadInput, match="not JSON"):
        scope_of(b"{'a': 1}")[1].holds("${trigger.json.a}")


NOW = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "hours"),
    [("3d", 72), (" 90 m", 1.5), ("0s", 0), ("2027-01-01T09:00", 8), ("2027-01-01 09:00:00z", 9)],
)
def test_wake_times(text, hours):
    assert wake_times.parse(text, NOW, "Europe/Berlin") == NOW + timedelta(hours=hours)


@pytest.mark.parametrize("text", ["", "30", "20270102", "1798761600", "-1d", "02.01.2027", "null"])
def test_a_wake_time_that_could_mean_several_things_is_refused(text):
    with pytest.raises(ValueError, match="neither a duration"):
        wake_times.parse(text, NOW, "UTC")


def test_check_compares_args_with_the_function(tmp_path):
    (tmp_path / "shop.py").write_text(
        "def mail(ctx, to, *, cc=None): pass\n@wraps\ndef wrapped(ctx, db): pass\n"
    )
    steps = [Step(python="shop:mail", args=args) for args in ({"too": 1}, {"to": 1, "cc": 2})]
    faults = step_code.check(
        Project(flows={"f": Flow([*steps, Step(python="shop:wrapped")])}), tmp_path
    )
    assert list(map(str, faults)) == [
        'flows.f.steps[0].args: shop:mail takes no "too"; did you mean "to"?',
        'flows.f.steps[0].args: shop:mail needs "to"',
    ]
