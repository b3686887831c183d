from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def test_a_batch_goes_in_one_request():
    changes = [{"warehouse": "north", "sku": sku} for sku in ("A-1", "B-2")]
    [request] = testing.run_flow("update_shop", PROJECT, batch=changes).requests
    assert request.json() == {"warehouse": "north", "changes": changes}
