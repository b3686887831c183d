"""The project's own parsers give a value or a ValueError, whatever they are given."""

import contextlib
import io
import os
from datetime import UTC, datetime, timedelta

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from multidict import CIMultiDict, CIMultiDictProxy

from tidegate import testing
from tidegate.basics import times, units
from tidegate.basics.errors import Invalid
from tidegate.model import keys
from tidegate.project import selectors, templates, wake_times
from tidegate.steps.errors import StepFailed
from tidegate.steps.http.http_reply import Reply, least_wait
from tidegate_gateway.projection.filters import Asked

thorough = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "8")) * 25)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=9).map("".join)


SELECTORS = st.builds(
    "{}:{}".format,
    st.sampled_from(selectors.SOURCES),
    made_of("a", "b", ".", "[0]", "[", "]", "\\", "\\.", "٣", "[٣]", "9" * 5000, " "),
)
CONTENT_TYPES = st.builds(
    "{}; charset={}; boundary={}".format,
    st.sampled_from(
        ["application/json", "multipart/form-data", "application/x-www-form-urlencoded"]
    ),
    st.sampled_from(["utf-8", "utf-16", "latin-1", "idna", "hex", "undefined", "utf-7", "\0", ""]),
    st.sampled_from(["b", "", '"', "\n"]),
)
PART = '--b\r\nContent-Disposition: form-data; name="a"'
BODIES = (
    made_of(
        *(
            '{"a":',
            '{"a":[{"b":1}]}',
            "[",
            "]",
            "}",
            '"\\ud83d"',
            "null",
            "1e999",
            "a=%ff&",
            "[" * 3000,
        ),
        *(PART, '; filename="../x"', "\r\n", "\r\n\r\n", "--b--", "\ufeff"),
    ).map(str.encode)
    | st.binary()
)


@thorough
@given(SELECTORS, CONTENT_TYPES, BODIES, made_of("a=", "&", "%", "%ff"))
def test_a_valid_selector_reads_any_request(text, content_type, body, query):
    try:
        selectors.parse(text)
    except ValueError:
        return
    request = selectors.Request([("content-type", content_type)], query, io.BytesIO(body))
    assert isinstance(request.text(text), str | None)
    with contextlib.suppress(ValueError):
        assert isinstance(request.key(text), str | None)


@thorough
@given(made_of("${", "}", "$", "$${", "{", "${a}"), st.text())
def test_a_template_never_rescans_a_value(template, value):
    with contextlib.suppress(ValueError):
        marked = templates.fill(template, lambda *_: "\ud800")
        assert templates.fill(template, lambda *_: value) == marked.replace("\ud800", value)


@thorough
@given(made_of("${", "}", "$", "{", "a"))
def test_any_text_can_be_escaped_in_a_template(text):
    assert templates.fill(text.replace("${", "$${"), lambda *_: "a value") == text


@pytest.mark.parametrize("parse", [units.seconds, units.size, units.spacing])
@thorough
@given(made_of("0", "1", "9" * 400, ".", "-", "/", "s", "d", "MiB", "e9", "²", "inf", "_"))
def test_an_amount_is_never_negative(parse, text):
    with contextlib.suppress(ValueError):
        assert parse(text) >= 0


@thorough
@given(
    made_of("2026-03-29", "0001-01-01", "9000-12-31", "T", "02:30", "24:00", "+23:59", "Z", "-W")
)
def test_a_time_is_always_in_utc(text):
    with contextlib.suppress(ValueError):
        assert not times.parse(text, "Europe/Berlin").utcoffset()


NOW = datetime(2027, 1, 1, tzinfo=UTC)
TIMES = made_of(
    *("2027-03-28T02:30", "0001-01-01", "9999-12-31T23:59", "+23:59", "-23:59", "Z", " "),
    *("0", "1", "9" * 400, ".", "e9", "-", "ms", "d", "٣"),
)
ZONES = st.sampled_from(["UTC", "Europe/Berlin", "Pacific/Kiritimati"])


@thorough
@given(TIMES, ZONES)
def test_a_pause_ends_within_its_limit_or_is_refused(text, zone):
    with contextlib.suppress(ValueError):
        assert wake_times.parse(text, NOW, zone) <= NOW + wake_times.LONGEST


@thorough
@given(TIMES, made_of("a", ":", "\0", "%", "x" * 300), ZONES)
def test_a_filter_is_read_or_refused_by_name(time, label, zone):
    try:
        wanted = Asked(since=time, label=label).parsed(zone)
    except Invalid as error:
        assert {fault.path for fault in error.faults} <= {"since", "label"}
    else:
        assert all(name and 0 < len(value) <= 255 for name, value in wanted.labels)


@thorough
@given(
    made_of("trigger", "triggers", "steps", ".", ".a", ".json", ".headers", "[0]", "[", "\\", "٣"),
    st.sampled_from([b'{"a": [{"a": null}]}', b"[", b"", b"\xff", b"[" * 3000, b"1e999999"]),
)
def test_a_value_is_filled_in_or_the_cycle_fails_by_name(tmp_path_factory, name, body):
    (folder := tmp_path_factory.getbasetemp() / "values").mkdir(exist_ok=True)
    steps = [{"name": "a", "http": {"url": "http://127.0.0.1:1/"}}]
    document = {"flows": {"f": {"steps": steps, "result": f"${{{name}}}"}}}
    (folder / "tidegate.toml").write_text(tomli_w.dumps(document))
    with contextlib.suppress(Invalid):
        error = testing.run_flow("f", folder, body=body, results={"a": body}).error
        assert error is None or isinstance(error, StepFailed)


DATES = made_of(
    "Fri, 01 Jan 2027 00:00:30", " GMT", " +9999", " -0000", "1 Jan 0001 0:0", "9" * 400, "."
)


@thorough
@given(DATES, DATES)
def test_retry_after_gives_a_wait_that_a_date_can_hold(asked, date):
    headers = CIMultiDictProxy(CIMultiDict({"Retry-After": asked, "Date": date}))
    assert NOW + timedelta(seconds=least_wait(Reply(429, headers, b""), NOW)) >= NOW


@thorough
@given(made_of("[", "]", ",", '"a"', "1.10", "null", "{}", '"\\ud83d"', "[" * 3000, "NaN"))
def test_a_typed_key_is_refused_or_can_be_hashed(text):
    try:
        key = selectors.typed_key(text, 2)
    except ValueError as error:
        assert "JSON array" in str(error)
    else:
        assert key is None or len(keys.of_value(key)) == 32
