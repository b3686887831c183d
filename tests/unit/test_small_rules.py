"""Small rules: a runner's silence, combined statuses, and how events are decoded."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from tests.harness.contexts import STARTED, received
from tidegate.basics.statuses import Status, worst
from tidegate.model import cloudevents
from tidegate_runner.presence import Silence


def test_silence_counts_only_while_the_broker_answers():
    silence = Silence()
    silence.answered(0)
    silence.heard("other")
    for now in range(1, 7):
        silence.answered(now)
    silence.unanswered()
    for now in range(100, 106):
        silence.answered(now)
    assert not silence.is_gone("other")
    silence.answered(106)
    assert silence.is_gone("other")


def test_several_statuses_give_the_least_advanced_or_worst():
    assert worst([Status.ERROR, Status.QUEUED, Status.RUNNING]) == "QUEUED"
    assert worst([Status.SUCCESS, Status.WARNING, Status.SKIPPED]) == "WARNING"


def test_unknown_types_and_fields_are_ignored():
    document = cloudevents.encode(STARTED, "runner")
    assert cloudevents.decode(document.replace(b'"data":{', b'"data":{"new":1,')) == STARTED
    assert cloudevents.decode(document.replace(b"RunStarted", b"RunInvented")) is None


@given(st.binary(), st.text() | st.sampled_from([',"body":"x"', 'say "hi"']))
def test_leaving_out_a_body_changes_nothing_else(body, text):
    texts = {"query": text, "headers": [("body", text)], "labels": {"size": "1", "body": text}}
    event = replace(received("t1"), size=len(body), body=body, **texts)
    document = cloudevents.without_body(cloudevents.encode(event, "gateway"))
    assert cloudevents.decode(document) == replace(event, body=b"")


def test_a_topics_event_stays_readable_without_its_body():
    document = cloudevents.for_subscribers(received("t1"), Raw(b'{"size":1,"body":"a\\"b"}'))
    assert cloudevents.without_body(document) == document
