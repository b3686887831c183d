"""When a retry is due, and what discards leave of a queue."""

from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from tests.harness.contexts import NOON
from tidegate.basics import ranges
from tidegate.project.definitions import Retry
from tidegate_runner.engine.retries import next_try


@given(st.floats(0, 1), st.integers(0, 200))
def test_waits_grow_within_their_bounds(chance, retries):
    wait = (
        next_try(Retry(attempts=999, delay="2s", max_delay="60s"), retries, NOON, NOON, chance)
        - NOON
    )
    assert min(2 * 2**retries, 48) <= wait.total_seconds() <= min(2.5 * 2**retries, 60)


def test_retries_end_by_count_or_time():
    later = NOON + timedelta(seconds=59.5)
    assert [next_try(Retry(), n, NOON, NOON, 0) is None for n in (3, 4)] == [False, True]
    assert next_try(Retry(for_="1m"), 50, NOON, later, 0) == NOON + timedelta(minutes=1)
    assert next_try(Retry(for_="1m"), 1, NOON, NOON + timedelta(minutes=1), 0) is None


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20))), st.integers(0, 20))
def test_what_is_left_of_a_queue_is_what_was_not_dropped(dropped, place):
    left = ranges.past(ranges.gaps(ranges.merge(dropped)), place)
    for seq in range(1, 23):
        kept = not any(after < seq <= until for after, until in dropped)
        assert ranges.cover(left, seq) == (seq > place and kept)
