"""What holds for any JSON document and any form."""

import io
import json

from hypothesis import given
from hypothesis import strategies as st

from tidegate.bodies import forms
from tidegate.project import selectors

FORM = "application/x-www-form-urlencoded"


KEYS = st.text("ab.[ é0", min_size=1, max_size=3)
JSON = st.recursive(
    st.integers() | st.text() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(JSON, st.data())
def test_a_json_selector_finds_what_indexing_finds(document, data):
    request = selectors.Request([], "", io.BytesIO(json.dumps({"root": document}).encode()))
    path = "json:root"
    while isinstance(document, list | dict) and document:
        key = data.draw(
            st.sampled_from(list(document if isinstance(document, dict) else range(len(document))))
        )
        path += (
            f"[{key}]"
            if isinstance(key, int)
            else "." + key.replace(".", "\\.").replace("[", "\\[")
        )
        document = document[key]
    assert json.loads(request.select(selectors.parse(path)).raw) == document
    assert request.select(selectors.parse(path + ".absent")) is None


@given(
    st.binary(max_size=200),
    st.sampled_from([FORM, "multipart/form-data; boundary=b"]),
    st.sampled_from(["", "utf-16", "hex", "\0"]),
)
def test_any_bytes_are_a_form_or_a_bad_form(body, kind, charset):
    head = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n'
    try:
        parts = forms.parts(f"{kind}; charset={charset}", io.BytesIO(head + body + b"\r\n--b--"))
    except forms.BadForm as error:
        assert str(error)
    else:
        assert parts
