"""The tutorial and the guides, followed as they are written."""

import contextlib

import pytest

from tests.harness import ROOT
from tests.harness.pages import Reader, fits
from tidegate_cli.up import nats_binary

PAGES = [*ROOT.glob("docs/tutorial/*.md"), *ROOT.glob("docs/guides/*.md")]


@pytest.mark.parametrize(
    "page", sorted(p for p in PAGES if not p.name.startswith("move-")), ids=lambda page: page.stem
)
def test_a_reader_gets_what_the_page_says(page, tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        reader.env["TIDEGATE_NATS_SERVER"] = str(nats_binary.find())
        reader.follow(page.read_text())


def test_other_output_does_not_fit():
    assert fits("a ... c\nd", "a  b c\nx\nd")
    assert not fits("a\na", "a\nb")
    assert not fits("b\na", "a\nb")
