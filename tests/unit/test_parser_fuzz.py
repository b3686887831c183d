"""The project's own parsers give a value or a ValueError, whatever they are given."""

import contextlib
import io
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.basics import times, units
from tidegate.project import selectors, templates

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
