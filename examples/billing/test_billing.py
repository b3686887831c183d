from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def test_an_imported_order_is_announced():
    run = testing.run_flow("import_order", PROJECT, json={"order": 1001, "note": "private"})
    assert run.emitted == [("order_imported", {"order": 1001})]
