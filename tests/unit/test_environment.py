"""Variables that take their value from the environment or from `.env`."""

import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate import testing
from tidegate.basics.errors import Invalid
from tidegate.project import environment, local_values, project_file
from tidegate.project.environment import Environment, Unreadable
from tidegate.project.secrets import Secrets

WANTED = {"SHOP_URL": "https://köln.example/?a=b#c", "SHOP_KEY": "pa$$ word"}
CLEAN = "SHOP_URL=https://köln.example/?a=b#c\nSHOP_KEY=pa$$ word\n"
SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "export and quotes": 'export SHOP_URL="https://köln.example/?a=b#c"\r\n'
    "export SHOP_KEY='pa$$ word'",
    "comments": "# c\n\n  SHOP_URL = https://köln.example/?a=b#c  # d\nSHOP_KEY=pa$$ word \t\n",
    "an open quote before": 'OTHER="open\n' + CLEAN + 'LAST="x"\n',
    "a later line wins": "SHOP_KEY=old\n" + CLEAN,
    "another name": "HOST_=köln.example\n" + CLEAN.replace("köln.example", "${HOST_}"),
    "broken lines of others": "what is this\nOTHER=${NOT_SET_}\n" + CLEAN + 'LAST="open\n',
}
PROJECT = """
[variables]
limit = { type = "number", env = "SHOP_LIMIT", default = 5 }
url = { env = "SHOP_URL", default = "staging" }
[flows.f]
variables.path = { env = "SHOP_PATH", default = "${url}/orders" }
result = { limit = "${limit}", path = "${path}" }
steps = [{ command = ["true"] }]
"""


def saved(folder, content):
    (folder / ".env").write_bytes(content.encode() if isinstance(content, str) else content)
    return Environment(folder)


@pytest.mark.parametrize("way", SAVED)
def test_a_file_gives_the_same_values_however_it_was_saved(tmp_path, way):
    found = saved(tmp_path, SAVED[way])
    assert {name: found.get(name) for name in WANTED} == WANTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('\n\nSHOP_KEY="open\n', "line 3 of .env is not NAME=VALUE"),
        ('A_=1\nA_="2\nSHOP_KEY=${A_:-other}', "line 2"),
        ("SHOP_KEY: value\n", "line 1 of .env is not NAME=VALUE"),
        ("SHOP_KEY=a${NOT_SET_}b\n", "single quotes"),
        ("SHOP_KEY=köln\n".encode("latin-1"), "is not UTF-8"),
        ("SHOP_KEY=a\n".encode("utf-16"), "save it as UTF-8"),
        ("SHOP_KEY=ab\n" + "SHOP_KEY=${SHOP_KEY}${SHOP_KEY}\n" * 60, "larger than 1 MiB"),
    ],
)
def test_a_value_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    with pytest.raises(Unreadable, match=cause):
        saved(tmp_path, content).get("SHOP_KEY")


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\\'\r")))
def test_single_quotes_keep_any_text(text):
    assert environment.parse(f"A='{text}'\n", ".env") == {"A": text}


@given(st.text("AB_=#'\"${}:-\\ \r\nexport"))
def test_no_file_crashes_the_parser(text):
    assert all(isinstance(v, str | Unreadable) for v in environment.parse(text, ".env").values())


def test_the_real_environment_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "real")
    assert saved(tmp_path, CLEAN).get("SHOP_KEY") == "real"


def test_a_folder_of_that_name_is_no_file(tmp_path):
    (tmp_path / ".env").mkdir()
    assert Environment(tmp_path).get("SHOP_KEY") is None


def test_a_change_shows_and_a_file_that_is_being_saved_does_not(tmp_path, monkeypatch):
    now, file = [1000], tmp_path / ".env"
    monkeypatch.setattr(
        environment, "time", SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0])
    )

    def seen_after(text, age):
        now[0] += 10
        file.write_text(text)
        os.utime(file, (0, now[0] - age))
        return found.get("SHOP_KEY")

    found = Environment(tmp_path)
    saves = [("SHOP_KEY=old", 0), ("SHOP_KEY=ne", 0), ("", 4), ("SHOP_KEY=new", 1), ("", 6)]
    assert [seen_after(*save) for save in saves] == ["old", "old", "old", "new", None]
    assert seen_after("SHOP_KEY=back", 1) == "back"
    assert seen_after("SHOP_KEY=ba", 4) == "back"
    file.unlink()
    for wanted in ("back", None):
        now[0] += 10
        assert found.get("SHOP_KEY") == wanted


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(path)])
def test_a_file_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path, make):
    make(tmp_path / ".env")
    with pytest.raises(Unreadable):
        Environment(tmp_path).get("SHOP_KEY")


def test_one_file_serves_staging_and_production(tmp_path):
    (tmp_path / "tidegate.toml").write_text(PROJECT)
    assert testing.run_flow("f", tmp_path).result == {"limit": 5, "path": "staging/orders"}
    saved(tmp_path, "SHOP_LIMIT=9\nSHOP_URL=live")
    assert testing.run_flow("f", tmp_path).result == {"limit": 9, "path": "live/orders"}
    saved(tmp_path, "SHOP_PATH='${url}'")
    assert testing.run_flow("f", tmp_path).result["path"] == "${url}"


def test_a_value_of_the_wrong_type_never_falls_back_on_the_default(tmp_path):
    (tmp_path / "tidegate.toml").write_text(PROJECT)
    saved(tmp_path, "SHOP_LIMIT=many")
    assert "SHOP_LIMIT must be a number" in str(testing.run_flow("f", tmp_path).error)
    [fault] = local_values.faults(project_file.load(tmp_path), Secrets(tmp_path))
    assert fault.path == "variables.limit"


def test_env_cannot_replace_a_default_that_holds_a_secret():
    with pytest.raises(Invalid, match="needs type"):
        project_file.parse(
            PROJECT.replace('env = "SHOP_URL", default = "staging"', 'type = "secret", env = "K"')
        )
