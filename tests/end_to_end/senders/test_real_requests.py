"""Requests that have broken other receivers, on both kinds of address."""

import gzip
import hashlib
import zlib

import httpx
import psutil
import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import flow

FORM = "application/x-www-form-urlencoded"
STEPS = '[{ python = "scripted:describe" }, { python = "scripted:describe_form" }]'
MAPPINGS = {
    "as_json": {
        "order": ("number", "json:order"),
        "id": ("number", "json:id"),
        "price": ("number", "json:price"),
        "a": ("text", "json:a"),
        "b": ("text", "json:b"),
        "first": ("json", "json:[0]"),
    },
    "as_text": {"payload": ("text", "body"), "kind": ("text", "header:content-TYPE")},
    "as_any": {
        "payload": ("text", "body"),
        "order": ("text", "parameter:order"),
        "sheet": ("file", "parameterFile:upload"),
        "sku": ("text", "json:item.sku"),
    },
    "as_form": {
        **{
            name: ("text", f"parameter:{name}")
            for name in ("city", "price", "note", "id", "action")
        },
        "sku": ("text", "parameter:item[sku]"),
        "sheet": ("file", "parameterFile:upload"),
        "other": ("file", "parameterFile:second"),
    },
}


def mapped(name, table):
    mapping = ", ".join(f'{variable} = "{selector}"' for variable, (_, selector) in table.items())
    return flow(
        name,
        f"mapping = {{ {mapping} }}",
        f'url_trigger = {{ id = "{name}", public = true, mapping = {{ {mapping} }} }}',
        *(f'variables.{variable}.type = "{kind}"' for variable, (kind, _) in table.items()),
        steps=STEPS,
    )


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project("".join(mapped(*item) for item in MAPPINGS.items())).up()


class Address:
    def __init__(self, stack, pattern):
        self.stack, self.pattern = stack, pattern

    def request(self, flow_name, body=b"", content_type=None, method="POST", headers=None):
        headers = {"Content-Type": content_type} if content_type else headers
        return self.stack.http.request(
            method, self.pattern % flow_name, content=body, headers=headers
        )

    def seen(self, *arguments, **options):
        """What the steps saw, with the variables that have a value."""
        reply = self.request(*arguments, **options)
        assert reply.status_code == 200, reply.text
        self.trigger = reply.json().get("triggerId") or reply.json()["runId"]
        assert reply.headers["Tidegate-Trigger-Id"] == self.trigger
        seen = self.stack.seen(self.trigger) | self.stack.journal("seen", id=self.trigger)[1]
        return seen | {"variables": {n: v for n, v in seen["variables"].items() if v is not None}}

    def stored(self):
        return len(stored_events(self.stack.nats, "TIDEGATE_TRIGGERS"))


@pytest.fixture(params=["/hooks/%s", "/api/flow/v1?id=%s"], ids=["webhook", "url"])
def address(stack, request):
    return Address(stack, request.param)


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b'{"order":7}', "application/cloudevents+json"),
        (b'{"order":7}', "text/plain"),
        (b'{"order":7}', FORM),
        (b'{"order":7}', None),
        (b'\xef\xbb\xbf {"order": "7"}\r\n', "application/json"),
        ('{"order":7}'.encode("utf-16"), "application/json; charset=UTF-16"),
    ],
)
def test_json_is_json_whatever_it_is_labelled(address, body, content_type):
    seen = address.seen("as_json", body, content_type)
    assert (seen["variables"], seen["sha256"]) == ({"order": 7}, hashlib.sha256(body).hexdigest())
    assert int(seen["json"]["order"]) == 7


@pytest.mark.parametrize("body", ['{"q":"a&b=c+d"}', "100% süß\r\n"])
def test_a_body_labelled_as_a_form_is_still_exactly_its_text(address, body):
    assert address.seen("as_text", body.encode(), FORM)["variables"] == {
        "payload": body,
        "kind": FORM,
    }


@pytest.mark.parametrize(
    ("body", "charset"),
    [
        (b"city=K%F6ln&price=5%80", "windows-1252"),
        (b"city=K\xf6ln&price=5\xa4", '"ISO-8859-15"'),
        (b"city=K%C3%B6ln&price=5%E2%82%AC\n", "no-such-charset"),
        ("city=Köln&price=5€".encode(), "punycode"),
    ],
)
def test_a_form_is_read_in_its_charset(address, body, charset):
    seen = address.seen("as_form", body, f"{FORM}; charset={charset}")
    assert seen["variables"] == dict(seen["form"]) == {"city": "Köln", "price": "5€"}


def test_one_mapping_serves_json_forms_and_uploads(stack):
    url = "/api/flow/v1?id=%s"
    address = Address(stack, url)
    assert address.seen("as_any", b'{"item":{"sku":"A"}}', FORM)["variables"]["sku"] == "A"
    form = address.seen("as_any", b"order=7", FORM)["variables"]
    assert form == {"order": "7", "payload": "order=7"}
    upload = httpx.Request("POST", "http://x", files={"upload": ("a.xlsx", b"PK\xff\x00")})
    seen = address.seen("as_any", upload.read(), upload.headers["Content-Type"])
    assert list(seen["variables"]) == ["sheet"]
    assert "not JSON" in address.request("as_any", b'{"item":"a=b', FORM).json()["detail"]


def test_bytes_that_fit_no_declared_charset_are_named_and_not_guessed(stack):
    reply = Address(stack, "/api/flow/v1?id=%s").request("as_form", b"city=K%F6ln", FORM)
    assert reply.status_code == 400
    assert "city (parameter:city): is not valid UTF-8" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("encoding", "packed"),
    [
        ("gzip", gzip.compress(b'{"order":7}')),
        ("GZIP", gzip.compress(b'{"ord') + gzip.compress(b'er":7}')),
        ("deflate", zlib.compress(b'{"order":7}' + b" " * 3_000_000)),
    ],
    ids=["gzip", "two members", "large"],
)
def test_a_compressed_body_is_unpacked_and_a_cut_one_refused(address, encoding, packed):
    headers = {"Content-Encoding": encoding}
    seen = address.seen("as_json", packed, headers=headers)
    assert seen["json"] == {"order": 7}
    assert "content-encoding" not in dict(seen["headers"])
    before = address.stored()
    for broken in (packed[:-5], b'{"order":7}'):
        assert address.request("as_json", broken, headers=headers).status_code == 400
    assert address.stored() == before


def test_a_compression_bomb_gets_413_in_bounded_memory(address):
    gateway = psutil.Process(address.stack.pid("serve gateway"))
    bomb, before = gzip.compress(bytes(50_000_000)) * 40, gateway.memory_info().rss
    assert address.request("as_json", bomb, headers={"Content-Encoding": "gzip"}).status_code == 413
    assert gateway.memory_info().rss - before < 30 * 2**20


def test_numbers_keep_their_digits(address):
    body = b'{"id":9007199254740993,"price":19.90,"a":1.10e2}'
    expected = {"id": 9007199254740993, "price": "19.90", "a": "1.10e2"}
    assert address.seen("as_json", body, "application/json")["variables"] == expected
    assert address.stack.admin("GET", f"triggers/{address.trigger}/payload").content == body


@pytest.mark.parametrize(
    ("body", "variables"), [(b"", {}), (b"null", {}), (b'[{"x":1},2]', {"first": {"x": 1}})]
)
def test_an_empty_body_and_an_array_are_one_trigger_each(address, body, variables):
    before = address.stored()
    assert address.seen("as_json", body, "application/json")["variables"] == variables
    assert address.stored() == before + 1


def test_brackets_repeats_and_empty_values_survive(address):
    seen = address.seen("as_form", b"item%5Bsku%5D=A-1&tag=red&tag=blue&note=", FORM)
    assert seen["variables"] == {"sku": "A-1", "note": ""}
    assert seen["form"] == [["item[sku]", "A-1"], ["tag", "red"], ["tag", "blue"], ["note", ""]]


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ("Größen 注文.csv", "Größen 注文.csv"),
        ("../x", "x"),
        ("C:\\\\Temp\\\\x.csv", "x.csv"),
        ("..", "upload"),
    ],
)
@pytest.mark.parametrize("size", [1, 30_000])
def test_files_keep_their_names_and_bytes_each_on_its_field(address, sent, kept, size):
    content = "\xff\x00\r\n--" * size
    part = '--b\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    body = b"".join(
        part.format(name, f'; filename="{sent}"' * is_file).encode() + data + b"\r\n"
        for name, is_file, data in [
            ("upload", True, content.encode("latin-1")),
            ("second", True, b"two"),
            ("city", False, "Köln".encode()),
        ]
    )
    seen = address.seen("as_form", body + b"--b--\r\n", "multipart/form-data; boundary=b")
    sheet, other = {"name": kept, "content": content}, {"name": kept, "content": "two"}
    assert seen["variables"] == {"city": "Köln", "sheet": sheet, "other": other}
    assert seen["files"] == [["upload", sheet], ["second", other]]


def test_control_words_in_a_body_are_data(address):
    seen = address.seen("as_form", b"id=pay_123&action=status&t=1&delayMinutes=90", FORM)
    assert seen["variables"] == {"id": "pay_123", "action": "status"}
    assert len(seen["form"]) == 4


def test_half_an_emoji_and_a_nul_are_stored_and_break_nothing(address):
    seen = address.seen("as_json", rb'{"a":"x\ud83d \\ud83d \ud83d\ude00","b":"\u0000"}')
    assert seen["variables"] == {"a": "x\ufffd \\ud83d 😀", "b": "\0"}
    assert address.seen("as_json", b'{"order":8}')["variables"] == {"order": 8}


def test_probes_and_link_previews_start_nothing(address):
    before = address.stored()
    for method, headers in [
        ("HEAD", {}),
        ("OPTIONS", {}),
        ("GET", {"User-Agent": "Slackbot-LinkExpanding 1.0 (+https://api.slack.com/robots)"}),
        ("GET", {"User-Agent": "WhatsApp/2.23.20.0"}),
        ("GET", {"Sec-Purpose": "prefetch;prerender"}),
    ]:
        assert address.request("as_text", method=method, headers=headers).is_success
    assert address.stored() == before
    address.seen("as_text", headers={"User-Agent": "Slackbot 1.0 (+https://api.slack.com/robots)"})
