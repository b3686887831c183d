from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent
CART = {"cart": 1042, "email": "ada@example.com"}


def test_an_unpaid_cart_gets_a_reminder():
    run = testing.run_flow("follow_up", PROJECT, json=CART)
    assert run.result == {"reminder": "Your cart 1042 is waiting", "review": None}


def test_a_paid_cart_is_asked_for_a_review():
    payment = {"cart": 1042, "amount": 20}
    results = {"paid_in_time": payment, "paid": payment}
    run = testing.run_flow("follow_up", PROJECT, json=CART, results=results)
    assert run.result == {"reminder": None, "review": "How was your order of 20 EUR?"}
