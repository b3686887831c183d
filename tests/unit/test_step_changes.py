"""Which changes to a flow's steps put a partly done trigger at risk."""

import pytest

from tidegate.model.step_changes import StepChanges
from tidegate.project.definitions import Flow, Http, Step

FIRST, SECOND = (Step(http=Http("https://erp.example/a", body=body)) for body in "12")
OTHER, NAP = Step(http=Http("https://erp.example/b")), Step(name="nap", sleep="1d")
POST = "POST https://erp.example/a"


@pytest.mark.parametrize(
    ("old", "new", "pause", "risks"),
    [
        ([FIRST], [OTHER], None, {POST}),
        ([FIRST], [SECOND, FIRST], None, {POST}),
        ([FIRST, SECOND], [SECOND], None, {POST}),
        ([FIRST, NAP], [NAP, OTHER], "nap", {POST}),
        ([FIRST, FIRST], [SECOND, FIRST, FIRST], None, {POST}),
        ([FIRST], [SECOND], None, set()),
        ([FIRST, FIRST], [SECOND, FIRST], None, set()),
        ([FIRST, SECOND], [SECOND, SECOND], None, set()),
        ([FIRST], [OTHER, FIRST, SECOND], None, set()),
        ([FIRST, OTHER], [OTHER], None, set()),
        ([FIRST], [Step(name=POST, http=OTHER.http)], None, set()),
        ([FIRST, NAP], [OTHER, NAP], "nap", set()),
    ],
)
def test_a_step_that_is_done_is_at_risk_if_its_identity_is_lost_or_passed_on(
    old, new, pause, risks
):
    changes = StepChanges(Flow(old), Flow(new))
    assert changes.at_risk([POST], pause) == risks
    assert changes.matter or not risks


def test_a_step_that_keeps_its_name_may_become_like_another():
    old, new = (
        Flow([Step(name="first", sleep=first), Step(name="then", sleep=then)])
        for first, then in [("1d", "3d"), ("3d", "7d")]
    )
    assert not StepChanges(old, new).matter
