from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent
ORDER = {"id": 1, "customer": {"id": 7}, "line_items": [{"sku": "MUG"}]}


def send_order(order_reply):
    return testing.run_flow(
        "send_order",
        PROJECT,
        json=ORDER,
        headers={"X-Shopify-Topic": "orders/create"},
        variables={"erp_key": "test-key"},
        results={"customer": {"id": "C-7"}, "order": order_reply},
    )


def test_the_order_is_booked_under_the_erps_customer():
    run = send_order({"number": "SO-1"})
    _, order, notice = run.requests
    assert order.json() == {"customer": "C-7", "reference": 1, "items": [{"sku": "MUG"}]}
    assert notice.json() == {"text": "Order SO-1 is booked"}
    assert run.result == {"erpCustomer": "C-7", "erpOrder": "SO-1"}


def test_no_notice_goes_out_for_a_rejected_order():
    run = send_order({"status": 422, "json": {"error": "unknown article"}})
    assert (run.status, len(run.requests)) == ("ERROR", 2)
