"""Text in bodies, and the causes of errors."""

import json
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.bodies.text_search import Needle
from tidegate_gateway.projection import causes

FORM, JSON = "application/x-www-form-urlencoded", "application/json"
TEXT = st.text(st.characters(categories=("L", "N", "P", "S", "Zs")), min_size=1, max_size=12)


@given(TEXT)
def test_text_is_found_however_it_is_escaped(text):
    document = json.dumps({"note": text})
    for kind, body in [
        (JSON, document.replace("/", "\\/").encode()),
        (JSON, json.dumps({"note": text}, ensure_ascii=False).encode()),
        (JSON, json.dumps({"inner": document}).encode()),
        (FORM, urlencode({"note": text}).encode()),
        (FORM, urlencode({"payload": document}).encode()),
        ("text/plain; charset=utf-16", f"<{text}>".encode("utf-16")),
    ]:
        assert Needle(text).is_in_body(kind, body), body


@pytest.mark.parametrize(
    ("text", "kind", "body", "found"),
    [
        ("ada@EXAMPLE.com", FORM, b"to=Ada%40example.com", True),
        (
            "MÜLLER",
            "text/xml",
            '<?xml version="1.0" encoding="latin-1"?>Müller'.encode("latin-1"),
            True,
        ),
        ("Müller", f"{FORM}; charset=latin-1", b"name=M%FCller", True),
        ("Müller", JSON, '"Mu\u0308ller"'.encode(), True),
        ("Tom & Jo", "text/xml", b"<a>Tom &amp; Jo</a>", True),
        ("100%", JSON, b'"1000"', False),
        ("a_c", JSON, b'"abc"', False),
        ("x", "image/png", b"\x89\xff\\ud800%", False),
    ],
)
def test_text_is_text_in_any_case_and_charset(text, kind, body, found):
    assert Needle(text).is_in_body(kind, body) is found


def test_errors_have_one_cause_unless_their_step_status_or_words_differ():
    def cause(step=2, url="/orders/1042", status=400, why='unknown sku "A-7" of ada@example.com'):
        return causes.of(f"step {step} (http): POST https://erp{url} answered {status}: {why}")

    assert cause() == cause(url="/orders/7", why='unknown sku "hat" of bob@example.org')
    others = {cause(step=3), cause(status=503), cause(why="no stock"), cause(url="/carts/1")}
    assert len(others | {cause()}) == 5
