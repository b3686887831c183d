"""Bodies are sent and read as their Content-Type and Content-Encoding say."""

import gzip
import io
import tracemalloc
import zlib
from decimal import Decimal
from urllib.parse import parse_qsl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.http_steps import build, prepared, send
from tests.harness.receiver import receiver
from tidegate.basics.units import MIB
from tidegate.bodies import encoding, forms
from tidegate.project.definitions import Http, Respond
from tidegate.steps import respond_step
from tidegate.steps.errors import BadInput, StepFailed
from tidegate.steps.http import http_request

LATIN = "; charset=ISO-8859-1"
PROLOG = '<?xml version="1.0" encoding="ISO-8859-1"?>'


def requested(body, content_type, **variables):
    http = Http("https://erp.test", headers={"Content-Type": content_type}, body=body)
    request = build(http, **variables)
    return request.headers["Content-Type"], request.body


def responded(body, content_type, **variables):
    ctx, scope = prepared(variables)
    respond_step.run(Respond(headers={"Content-Type": content_type}, body=body), ctx, scope)
    return ctx.response.headers["content-type"], ctx.response.body


@pytest.mark.parametrize("sent", [requested, responded])
@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        ("<a>${v}</a>", "text/xml" + LATIN, b"<a>K\xf6ln</a>"),
        ("${v}", 'text/plain; CHARSET="utf-16le"', "Köln".encode("utf-16le")),
        ("${v}", "text/plain", "Köln".encode()),
        (PROLOG + "<a>${v}</a>", "text/xml", PROLOG.encode() + b"<a>K\xf6ln</a>"),
        ({"city": "${v}"}, "application/json" + LATIN, b'{"city":"K\xf6ln"}'),
        ("city=${v}", forms.URLENCODED + LATIN, b"city=K%F6ln"),
        ({"city": "${v}"}, forms.URLENCODED + LATIN, b"city=K%F6ln"),
        ({"city": "${v}"}, forms.URLENCODED, b"city=K%C3%B6ln"),
    ],
)
def test_a_body_goes_in_its_declared_charset(sent, body, content_type, expected):
    assert sent(body, content_type, v="Köln") == (content_type, expected)


@pytest.mark.parametrize("sent", [requested, responded])
@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        ("${v}", "text/xml" + LATIN, r"'€' \(U\+20AC\).* ISO-8859-1"),
        ("a=${v}", forms.URLENCODED + LATIN, "20AC"),
        ({"a": "${v}"}, forms.URLENCODED + LATIN, "20AC"),
        ("${v}", "text/plain; charset=rot13", 'unknown charset, "rot13"'),
        (["${v}"], forms.URLENCODED, "must be a table"),
    ],
)
def test_a_body_that_cannot_be_encoded_fails_for_good(sent, body, content_type, cause):
    with pytest.raises(BadInput, match=cause):
        sent(body, content_type, v="5 €")


@given(st.dictionaries(st.text(), st.text()))
def test_any_table_comes_back_from_its_form(table):
    _, body = encoding.encode(table, forms.URLENCODED)
    assert dict(parse_qsl(body.decode(), keep_blank_values=True)) == table


def test_a_form_holds_typed_and_nested_values_and_files(tmp_path):
    table = {"n": "${n}", "on": True, "no": "${no}", "tag": ["a", "b"], "items": [{"sku": 1}]}
    _, body = requested(table, forms.URLENCODED, n=Decimal("19.90"))
    assert body == b"n=19.90&on=true&no=&tag=a&tag=b&items%5B0%5D%5Bsku%5D=1"
    (sheet := tmp_path / "rows.csv").write_bytes(b"\xff1,2")
    content_type, body = requested({"city": "Köln", "sheet": "${f}"}, forms.MULTIPART, f=sheet)
    parts = forms.parts(content_type, io.BytesIO(body))
    assert parts == [("city", "Köln"), ("sheet", forms.Upload("rows.csv", b"\xff1,2"))]


@pytest.mark.parametrize(
    ("received", "body"),
    [("text/xml; charset=utf-8", "ö".encode()), ("application/json", "ö".encode()), ("", b"\xf6")],
)
def test_a_triggers_body_is_recoded_only_if_its_charset_is_known(received, body):
    http = Http("https://erp.test", headers={"Content-Type": "text/xml" + LATIN})
    assert http_request.build(http, 1, *prepared(body=body, content_type=received)).body == b"\xf6"


async def answered(headers, body):
    with receiver(lambda _: (200, headers, body)) as server:
        return await send(Http(server.url))


@pytest.mark.parametrize(
    ("charset", "encoding"), [(LATIN, "latin-1"), ("", "utf-8-sig"), ("", "utf-16")]
)
async def test_a_reply_is_read_in_its_declared_charset(charset, encoding):
    headers = {"Content-Type": "application/json" + charset, "Link": ["a", "b"]}
    reply = await answered(headers, '["Köln", 1.10]'.encode(encoding))
    assert reply.json(parse_float=Decimal) == ["Köln", Decimal("1.10")]
    assert reply.headers["LINK"] == "a, b"


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("gzip", gzip.compress(b"or") + gzip.compress(b"der")),
        ("deflate, GZIP", gzip.compress(zlib.compress(b"order"))),
        (["gzip", "gzip"], gzip.compress(gzip.compress(b"order"))),
        ("identity", b"order"),
        ("deflate", zlib.compress(b"order", wbits=-15)),
    ],
    ids=range(5),
)
async def test_a_compressed_reply_is_unpacked(coding, body):
    assert (await answered({"Content-Encoding": coding}, body)).body == b"order"


@pytest.mark.parametrize("coding", ["gzip", "gzip, gzip", "gzip, gzip, gzip"])
async def test_a_reply_that_unpacks_to_a_gigabyte_is_refused_within_its_limit(coding):
    body = gzip.compress(bytes(MIB)) * 1024
    for _ in range(coding.count(",")):
        body = gzip.compress(body)
    tracemalloc.start()
    try:
        with pytest.raises(StepFailed, match="larger than 32 MiB"):
            await answered({"Content-Encoding": coding}, body)
        assert tracemalloc.get_traced_memory()[1] < 80 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Content-Encoding": "gzip"}, "not valid gzip"),
        ({"Content-Encoding": "gzip," * 50}, "compressed more than 4 times"),
        ({"Content-Length": 99, "Connection": "close"}, "the reply broke off"),
        ({"Content-Length": "many"}, "not valid HTTP"),
    ],
)
async def test_a_broken_reply_is_named(headers, cause):
    with pytest.raises(StepFailed, match=cause):
        await answered(headers, b"order")


async def test_a_deflated_reply_that_is_cut_short_fails():
    with pytest.raises(StepFailed, match="cut short"):
        await answered({"Content-Encoding": "deflate"}, zlib.compress(bytes(range(256)) * 99)[:-20])


XML = '<?xml version="1.0" encoding="{}"?><city>Köln</city>'


@pytest.mark.parametrize(
    ("received", "body", "wanted", "sent"),
    [
        (
            kind,
            XML.format("ISO-8859-1").encode("latin-1"),
            "text/xml; charset=utf-8",
            XML.format("utf-8").encode(),
        )
        for kind in ("text/xml", f"text/xml{LATIN}")
    ]
    + [
        (
            f"{forms.URLENCODED}; charset=utf-8",
            b"c=K%C3%B6ln",
            forms.URLENCODED + LATIN,
            b"c=K%F6ln",
        )
    ],
)
def test_a_forwarded_body_is_in_the_charset_that_it_is_labelled_with(received, body, wanted, sent):
    http = Http("http://erp.test", headers={"Content-Type": wanted})
    assert http_request.build(http, 1, *prepared(body=body, content_type=received)).body == sent


async def test_a_replys_text_follows_its_xml_prolog():
    text = XML.format("ISO-8859-1")
    assert (await answered({"Content-Type": "text/xml"}, text.encode("latin-1"))).text() == text
