import contextlib
import shutil
import sqlite3
from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def test_an_order_is_booked(tmp_path):
    # The step writes beside the project file, so the test works on a copy.
    project = shutil.copytree(
        PROJECT, tmp_path / "shop", ignore=shutil.ignore_patterns(".*", "*.sqlite*")
    )
    run = testing.run_flow("import_order", project, json={"order": 1001})
    assert run.status == "SUCCESS"
    with contextlib.closing(sqlite3.connect(project / "orders.sqlite")) as db:
        assert db.execute("SELECT number, currency FROM orders").fetchall() == [("1001", "EUR")]
