"""Selectors, `when` and steps read a body alike, and name the cause if they cannot."""

import io
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import parse_qsl, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.basics.errors import Invalid
from tidegate.bodies import forms
from tidegate.context import Trigger
from tidegate.model.events import TriggerReceived
from tidegate.project import project_file, selectors
from tidegate.project.definitions import Flow, Verify
from tidegate.steps import filters
from tidegate.steps.errors import BadInput
from tidegate_gateway.ingress import signatures

FORM, JSON = forms.URLENCODED, "application/json"
ORDERS = {"json:kind": "order"}


def event(content_type, *headers):
    headers = [("content-type", content_type), *headers]
    return TriggerReceived("t", "webhook", datetime.now(UTC), 0, headers=headers)


def readers(body, content_type, *headers):
    sent = event(content_type, *headers)
    return selectors.Request(sent.headers, "", io.BytesIO(body)), Trigger(sent, body)


def outcome(read):
    try:
        return read()
    except ValueError:
        return "unreadable"


SCALARS = st.sampled_from(
    [
        *("1", "-0.10", "1e999", "01", "1.", "NaN", "-NaN", "1NaN", "Infinity", "-Infinity", "nul"),
        *("null", "true", '"Köln €"', '"NaN"', '"a\nb"', '"a\tb"', '"\\x"', '"a&b=c+%41"', '"😀"'),
        *('"\\ud83d"', '"\\ude00\\ud83d\\ude00"', '"\\\\ud83d"', '"\\ud83d\\u0041"', '"\\u00NaN"'),
    ]
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{' ,'.join(items)}]")
        | st.builds('{{"a":{},"{}": {}}}'.format, inner, st.sampled_from(["a", "NaN"]), inner)
    ),
    max_leaves=3,
)
CHARSETS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])


@st.composite
def requests(draw):
    """Sent rightly or wrongly labelled, as they are or in a form."""
    text, charset = f'{draw(st.sampled_from(["", " "]))}{{"a":{draw(VALUES)}}}\n', draw(CHARSETS)
    if as_form := draw(st.booleans()):
        escaped = quote_plus(text, encoding="cp1252" if "12" in charset else None, errors="replace")
        text = f"payload={escaped}"
    kind = FORM if as_form else draw(st.sampled_from([JSON, FORM, ""]))
    label = draw(st.sampled_from(["", f"; charset={charset}", "; charset=unknown"]))
    return text.encode(charset, "replace"), kind + label


@settings(max_examples=600)
@given(requests(), st.lists(st.sampled_from([".a", ".NaN", "[0]", "[1]"]), max_size=2))
def test_a_selector_gives_what_json_gives_and_fails_where_it_fails(sent, path):
    request, trigger = readers(*sent)

    def indexed():
        value = trigger.json()["a"]
        for part in path:
            if isinstance(value, list):
                value = {f"[{n}]": item for n, item in enumerate(value)}.get(part)
            else:
                value = value.get(part[1:]) if isinstance(value, dict) else None
        return repr(value)

    def selected():
        found = request.select(selectors.parse("json:a" + "".join(path)))
        return repr(found and json.loads(found.raw))

    assert outcome(selected) == outcome(indexed)


PIECES = st.sampled_from(
    [b"a=", b"&", b"%", b"%F6", b"%C3%B6", b"+", b"\xf6", b"\xef\xbb\xbf", b"\x81"]
)


@given(st.lists(PIECES, max_size=8).map(b"".join), st.just("") | CHARSETS)
def test_selectors_give_what_text_and_form_give_and_fail_where_they_fail(body, charset):
    request, trigger = readers(body, f"{FORM}; charset={charset}")
    assert outcome(lambda: request.read("body")) == outcome(trigger.text)
    assert outcome(lambda: request.read("parameter:a")) == outcome(lambda: trigger.form.get("a"))


@given(st.text("a=&+%4C3B6ö"), st.sampled_from(["", "%C3%B6" * 3000]))
def test_a_query_is_read_as_urllib_reads_it(text, padding):
    text = text + padding + text
    assert forms.pairs(text) == parse_qsl(text, True, errors="surrogateescape")


def test_only_the_field_that_does_not_fit_its_charset_fails():
    form = readers(b"\xef\xbb\xbfid=7&city=K%F6ln", FORM)[1].form
    assert (form["id"], form.getall("id"), form.get("no", 1)) == ("7", ["7"], 1)
    for read in (form.get, form.getone, form.getall, lambda _: dict(form), lambda _: form.values()):
        with pytest.raises(ValueError, match="'city' is not valid UTF-8"):
            read("city")


@pytest.mark.parametrize(
    ("named", "real"),
    [
        *((same, same) for same in ("ISO-8859-1", "windows-1251", "Shift_JIS", "UTF-16")),
        ("utf-16", "utf-8"),
        ("ISO-8859-1", "utf-8-sig"),
    ],
)
def test_xml_is_read_in_the_charset_of_its_prolog(named, real):
    text = f'<?xml version="1.0" encoding="{named}"?><a>§ 1</a>'
    request, trigger = readers(text.encode(real), "application/xml")
    assert trigger.text() == request.read("body") == text


@pytest.mark.parametrize(
    ("body", "label", "cause"),
    [
        (b"<a>\xf6</a>", "text/xml", "utf-8.*name the body's charset"),
        (b'<?xml version="1.0" encoding="x-own"?><a>\xf6</a>', "text/xml", "'x-own' is unknown"),
        (b"\x81", "text/plain; charset=windows-1252", "cp1252"),
    ],
)
def test_text_that_cannot_be_read_names_the_charset(body, label, cause):
    with pytest.raises(UnicodeDecodeError, match=cause):
        readers(body, label)[1].text()


@pytest.mark.parametrize(
    ("body", "label", "matches"),
    [
        (b'{"kind":"order","n":NaN}', JSON, True),
        (b"payload=%7B%22kind%22%3A%22order%22%7D", FORM, True),
        (*reversed(forms.encode([("payload", '{"kind":"order"}')])), True),
        (b"payload=%7B%22kind%22%3A%22order%22%7D&more=1", FORM, False),
        (b"webhook_id=7", FORM, False),
        (b"ping", FORM, False),
        (b"", JSON, False),
    ],
    # A multipart boundary is random, and every test process must list the same names.
    ids=lambda value: str(value).partition("; boundary")[0][:60] if isinstance(value, str) else "",
)
def test_when_decides_on_what_can_be_read(body, label, matches):
    assert filters.matches(ORDERS, readers(body, label)[0]) is matches


@pytest.mark.parametrize(
    ("when", "body", "label", "cause"),
    [
        (ORDERS, b'{"kind":"order","note":"a\nb"}', JSON, "json:kind: the body is not JSON"),
        (ORDERS, b'{"kind":"order","city":"K\xf6ln"}', JSON, "utf-8"),
        (ORDERS, b'\'{"kind":"a=b"}\'', FORM, "not JSON"),
        (ORDERS, b"[" * 100_000, JSON, "nested too deeply"),
        (ORDERS, b"payload=%7B", FORM, "payload is not JSON"),
        ({"parameter:city": "Köln"}, b"city=K%F6ln", FORM, "not valid UTF-8"),
        ({"parameter:a": 1}, b"--b\r\n", f"{forms.MULTIPART}; boundary=b", "multipart"),
    ],
    ids=range(7),
)
def test_when_names_what_it_cannot_read_unless_another_entry_decides(when, body, label, cause):
    request = readers(body, label, ("x-topic", "a"))[0]
    with pytest.raises(BadInput, match=cause):
        filters.matches(when | {"header:X-Topic": "a"}, request)
    assert not filters.matches(when | {"header:X-Topic": "b"}, request)
    assert filters.verdict(Flow([], when=when), event(label), body) is None


def test_a_stray_byte_elsewhere_does_not_cost_a_delivery_its_key():
    assert readers(b'{"id":7,"city":"K\xf6ln"}', JSON)[0].key(["json:id"]) == "7"


@pytest.mark.parametrize(
    ("when", "cause"),
    [('"header:X-Key" = "${key}"', "compared as written"), ('"json:a[10000]" = 1', "at most 9999")],
)
def test_check_refuses_a_when_that_could_never_match(when, cause):
    toml = '[variables]\nkey = { type = "secret", env = "KEY" }\n[webhooks.a]\n[flows.a]\n'
    with pytest.raises(Invalid, match=cause):
        project_file.parse(f'{toml}webhook = "a"\nsteps = [{{ command = ["true"] }}]\nwhen.{when}')


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


LARGE = {
    "array": ("json:a[0].id", b'{"a":[{"id":7}' + b",0" * 500_000 + b"]}", JSON),
    "not finite": ("json:a[0].id", b'{"a":[{"id":7}' + b",NaN" * 250_000 + b"]}", JSON),
    "object": ("json:id", b'{"id":7' + b',"b":0' * 200_000 + b"}", JSON),
    "deep": ("json:" + "[0]" * 30, b"[" * 30 + b"7" + b",0" * 500_000 + b"]" * 30, JSON),
    "form": ("parameter:id", b"id=7&a=" + b"%41" * 300_000, FORM),
    "payload": ("json:[0]", b"payload=%5B7" + b"%2C0" * 250_000 + b"%5D", FORM),
}


@pytest.mark.parametrize("shape", LARGE)
def test_a_selector_takes_a_small_multiple_of_the_body(shape):
    selector, body, label = LARGE[shape]
    found, peak = peak_of(lambda: readers(body, label)[0].read(selector))
    assert (found, peak < 5 * len(body)) == ("7", True)


@pytest.mark.parametrize("item", [b"{}", b'{"clientState":"forged"}'])
def test_forged_graph_items_take_no_memory(item):
    delivery = signatures.Delivery({}, b'{"value":[%s]}' % b",".join([item] * 100_000), "", 0)
    key, peak = peak_of(lambda: signatures.matching_key(Verify("graph", ""), [b"key"], delivery))
    assert (key, peak < len(delivery.body)) == (None, True)


@pytest.mark.parametrize(
    ("content_type", "body", "selector"),
    [(JSON, b'{"id": "7"}', "json:id"), (FORM, b"id=7", "parameter:id")],
)
def test_a_body_that_is_slow_to_read_holds_up_no_other(content_type, body, selector):
    reading, let_go = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def read(self, *size):
            reading.set()
            let_go.wait()
            return super().read(*size)

    def select(file):
        return selectors.Request([("content-type", content_type)], "", file).read(selector)

    with ThreadPoolExecutor(2) as threads:
        slow = threads.submit(select, Slow(body))
        try:
            assert reading.wait(10)
            assert threads.submit(select, io.BytesIO(body)).result(10) == "7"
        finally:
            let_go.set()
    assert slow.result() == "7"
