"""The abandoned-cart example as its README runs it, with shorter waits."""

import shutil

from tests.harness import ROOT
from tests.harness.waiting import until


def test_only_an_unpaid_cart_gets_a_reminder_and_only_a_paid_one_a_review(project):
    stack = project()
    shutil.copytree(ROOT / "examples" / "abandoned_cart", stack.folder, dirs_exist_ok=True)
    stack.up()

    def pay(cart):
        body = f'{{"cart": {cart}, "amount": 19.90}}'
        stack.send("payments", content=body, headers={"Content-Type": "application/json"})

    def start(cart, **waits):
        variables = {"cart": str(cart), "email": "ada@example.com", "review_after": "1ms", **waits}
        return stack.post("flows/follow_up/runs", json={"variables": variables})["triggerId"]

    def paused_in(trigger_id):
        pause = stack.get(f"triggers/{trigger_id}")["runs"][0]["pause"]
        return pause and pause["step"]

    late, never = start(1, remind_after="1ms"), start(2, remind_after="1ms", give_up_after="1ms")
    prompt, real = start(3), stack.send("carts", {"cart": 4, "email": "ada@example.com"})
    until(lambda: paused_in(late) == "paid")
    for cart in (1, 3, 4):
        pay(cart)

    review = "How was your order of 19.90 EUR?"
    assert [stack.settled(one)["result"] for one in (late, never, prompt)] == [
        {"reminder": "Your cart 1 is waiting", "review": review},
        {"reminder": "Your cart 2 is waiting", "review": None},
        {"reminder": None, "review": review},
    ]
    assert stack.messages(late).count("Mail to ada@example.com: Your cart 1 is waiting") == 1
    until(lambda: paused_in(real) == "shipping")
