import pytest

from tidegate.service import traces

IDS = f"{'a' * 32}-{'b' * 16}"
PARENT = ("traceparent", f"00-{IDS}-01")


@pytest.mark.parametrize(
    ("sent", "passed_on"),
    [
        (f"00-{IDS}-01", f"00-{IDS}-01"),
        (f"01-{IDS}-01", f"00-{IDS}-01"),
        (f"cc-{IDS}-09-what-the-future-adds", f"00-{IDS}-01"),
        (f"cc-{IDS}-01.more", None),
        (f"00-{IDS}-01-more", None),
        (f"ff-{IDS}-01", None),
        (f"01-{'0' * 32}-{'b' * 16}-01", None),
    ],
)
def test_a_traceparent_of_any_version_is_read(sent, passed_on):
    span = traces.parent([("traceparent", sent)])
    assert (span and span.traceparent) == passed_on


@pytest.mark.parametrize(
    ("headers", "passed_on"),
    [
        ([PARENT, ("tracestate", "a=1 ,, t@b=x y"), ("tracestate", "c=3")], "a=1,t@b=x y,c=3"),
        ([PARENT, ("tracestate", "a=1,B=2")], None),
        ([PARENT, ("tracestate", ",".join(f"k{n}=1" for n in range(33)))], None),
        ([PARENT, PARENT, ("tracestate", "a=1")], None),
        ([("tracestate", "a=1")], None),
    ],
)
def test_a_tracestate_goes_with_a_valid_parent(headers, passed_on):
    assert traces.state(headers) == passed_on
