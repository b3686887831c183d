"""The runner's and the queue service's rules, with a given clock."""

from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from tidegate_runner.lanes.decisions import Cause, Rules, Waiting

from tests.harness.contexts import NOON, QUEUE, STARTED, received
from tidegate.basics.statuses import Status, worst
from tidegate.model import cloudevents
from tidegate.model.catalog import Catalog
from tidegate.model.catalog_fold import evolve
from tidegate.model.events import AppliedFlow, Failure, FlowActivated, LaneState
from tidegate.project.definitions import Flow, Retry
from tidegate_queue.stopped_flows import decide
from tidegate_runner.lanes import decisions
from tidegate_runner.presence import Silence
from tidegate_runner.protocol import Ended

RULES = Rules(activation=3)


def outcome(seq, cause=None, **ended):
    return decisions.outcome(
        Waiting(seq, received(f"t{seq}")), Ended(NOON, NOON, **ended), Failure(seq, 0), cause, RULES
    )


def finish(*outcomes, cause=None):
    return decisions.finished(STARTED, list(outcomes), 0, cause, RULES, NOON)


def test_a_failure_leaves_the_place_before_it_and_stops_the_lane():
    run = finish(outcome(10), outcome(11, error="boom"))
    assert (run.status, run.state.places, run.state.failures) == (
        "ERROR",
        {QUEUE: 10},
        {QUEUE: Failure(11, 1)},
    )
    assert (run.state.stop.trigger_id, run.triggers[1].status) == ("t11", "QUEUED")


def asked_to_wait(seconds, retry, chance=0):
    ended = Ended(NOON, NOON, error="429", least_wait=seconds)
    rules = Rules(retry=retry, on_error="park", chance=chance)
    return decisions.outcome(Waiting(10, received()), ended, Failure(10, 0), None, rules)


@given(st.integers(0, 80_000), st.floats(0, 1), st.sampled_from([None, "1d"]))
def test_a_retry_waits_as_long_as_the_server_asks_even_past_max_delay(seconds, chance, within):
    retry = Retry(for_=within, delay="4s", max_delay="10s")
    waits = (asked_to_wait(seconds, retry, chance).retry_at - NOON).total_seconds()
    assert max(seconds, 4) <= waits <= max(seconds, 4) + 1


def test_a_wait_that_a_server_asks_for_is_bounded_by_for_or_else_by_a_day():
    assert asked_to_wait(3e9, Retry()).retry_at == NOON + timedelta(days=1)
    assert asked_to_wait(2 * 86400, Retry(for_="3d")).retry_at == NOON + timedelta(days=2)
    too_long = asked_to_wait(3e9, Retry(for_="6h"))
    assert too_long.parked and too_long.error.endswith("would end after the retry's `for`")


def test_a_wait_that_a_server_asks_for_adds_no_attempt():
    for retry in (None, Retry(attempts=1)):
        failed = asked_to_wait(26, retry)
        assert (failed.retry_at, failed.parked, failed.error) == (None, True, "429")


def test_a_cancelled_cycle_is_final_and_stops_nothing():
    run = finish(outcome(10, Cause.CANCELLED, interrupted=True), cause=Cause.CANCELLED)
    assert (run.status, run.state) == ("CANCELLED", LaneState(places={QUEUE: 10}))


def test_tidegates_own_trouble_is_no_outcome_unless_the_cycle_committed():
    for cause in (Cause.SHUTDOWN, Cause.LEASE_LOST):
        assert outcome(10, cause, error="killed") is None
        assert outcome(10, cause).status == "SUCCESS"
        assert finish(cause=cause).state == STARTED.state


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.booleans(), st.data())
def test_reporting_progress_on_the_way_changes_nothing_at_the_end(warnings, fails, data):
    outcomes = [outcome(10 + n, warned=warned) for n, warned in enumerate(warnings)]
    outcomes += [outcome(50, error="boom")] * fails
    split = data.draw(st.integers(1, len(outcomes)))
    progress = decisions.progressed(STARTED, 1, outcomes[:split], None, RULES)
    stored = cloudevents.decode(cloudevents.encode(progress, "runner"))
    run = decisions.finished(stored, outcomes, split, None, RULES, NOON)
    assert (run.state, run.status) == (finish(*outcomes).state, finish(*outcomes).status)


def test_a_stop_deactivates_once_and_not_after_a_later_activation():
    run = finish(outcome(10, error="boom"))
    catalog = Catalog(flows={"orders": AppliedFlow("f1", "orders", Flow([]))})
    catalog = evolve(catalog, FlowActivated("orders", "f1", NOON), 3)
    event = decide(catalog, run.lane, run.state, NOON)
    assert event.reason == "trigger t10 failed: boom"
    assert decide(evolve(catalog, event, 4), run.lane, run.state, NOON) is None
    assert (
        decide(evolve(catalog, FlowActivated("orders", "f1", NOON), 4), run.lane, run.state, NOON)
        is None
    )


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


def test_the_longest_run_of_a_flow_with_many_steps_fits_one_event():
    ended = [outcome(10 + n, steps=[1234.56] * 200) for n in range(1000)]
    run = decisions.finished(STARTED, ended, 990, None, RULES, NOON)
    assert len(cloudevents.encode(run, "runner")) < 2**20
    assert (len(run.triggers), run.triggers[990:]) == (1000, ended[990:])


@given(st.binary(), st.text() | st.just(',"body":"x"'))
def test_leaving_out_a_body_changes_nothing_else(body, text):
    event = replace(received("t1"), body=body, query=text, headers=[("body", text)])
    document = cloudevents.without_body(cloudevents.encode(event, "gateway"))
    assert cloudevents.decode(document) == replace(event, body=b"")
