"""What `check` refuses in flows that start flows."""

import pytest

from tidegate.basics.errors import Invalid
from tidegate.project import project_file


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('a.steps = [{ flow = "b" }]\nb.steps = [{ flow = "a" }]', "in a loop"),
        ('a.steps = [{ flow = "a" }]', "a -> a"),
        ('a.steps = [{ flow = "nope" }]', 'no flow "nope"'),
        ('a.steps = [{ flow = "b", variables.v = "${k}" }]', "a secret cannot be passed on"),
        ('a.steps = [{ flow = "b", variables.x = 1 }]', 'named "x"'),
        ('a.steps = [{ python = "a:b", wait = true }]', "go with a flow step"),
        ('b.url_trigger.id = "b"', "anyone can guess a chosen id"),
        ('b.url_trigger.mode = "redirect"', "success_url: is needed"),
        ('b.url_trigger.mapping.v = "query:v"', "must be body, header:NAME"),
        ('b.url_trigger.mapping.v = "json:a..b"', "must have a path"),
        ('b.url_trigger.mapping.v = "parameterFile:v"', 'type = "file"'),
        ('b.url_trigger.mapping.k = "body"', "a secret cannot be overridden"),
        ('b.initial_last_runtime = "yesterday"', "is not a time"),
    ],
)
def test_faults_in_starts_are_refused(toml, message):
    start = 'variables.k = { type = "secret", env = "K" }\n[flows]\nb.variables.v = {}\n'
    start += "" if "b.steps" in toml else 'b.steps = [{ python = "a:b" }]\n'
    with pytest.raises(Invalid) as refused:
        project_file.parse(start + toml)
    assert message in str(refused.value)
