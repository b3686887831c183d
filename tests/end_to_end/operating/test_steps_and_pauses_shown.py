"""What the command, the client and the console show of steps, journals, pauses and results."""

import json
import re
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.harness.browser import chromium, sign_in
from tests.harness.receiver import receiver
from tests.harness.stack import ADMIN_TOKEN, flow, with_shop_steps
from tests.harness.waiting import until
from tidegate.client import Client

MARKUP = "<b id=injected>\x1b[31m\x9b"
ORDER = """[{ name = "customer", http.url = "${erp}/customers" },
  { name = "gift", python = "shop:mark", if = "${trigger.json.gift}" },
  { name = "notice", python = "shop:fail_while", args.name = "down" }]"""
CART = """[{ name = "paid", wait_for = { webhook = "payments", key = "${cart}", timeout = "3d" } },
  { name = "remind", python = "shop:mark", unless = "${steps.paid}" },
  { name = "rest", sleep = "1ms" }]"""
PROJECT = (
    '[webhooks.payments]\npath = "payments"\npublic = true\nkey = "json:cart"\n'
    + flow(
        "orders",
        'on_error = "park"',
        'result = { price = "${steps.customer.json.price}", note = "${steps.customer.json.note}" }',
        steps=ORDER,
    )
    + flow("carts", 'variables.cart.default = "1"', 'result = "${steps.paid.json}"', steps=CART)
    + flow("stubborn", 'retry = { attempts = 22, delay = "1ms", max_delay = "1ms" }')
)


@pytest.fixture(scope="module")
def erp():
    reply = f'{{"price": 19.90, "note": {json.dumps(MARKUP)}}}'.encode()
    with receiver(lambda _: (200, {"Content-Type": "application/json"}, reply)) as server:
        yield server


@pytest.fixture(scope="module")
def stack(module_project, erp):
    return with_shop_steps(module_project(f'variables.erp.default = "{erp.url}"\n{PROJECT}')).up()


@pytest.fixture(scope="module")
def page(stack):
    faults = []
    with chromium() as browser:
        page = browser.new_page(base_url=stack.url, viewport={"width": 375, "height": 800})
        page.questions = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (page.questions.append(dialog.message), dialog.accept()))
        page.goto("/")
        sign_in(page)
        expect(page.locator("h1")).to_have_text("Overview")
        yield page
    assert faults == []


def parked(stack):
    (stack.folder / "down").touch()
    order = stack.send("orders", {})
    assert stack.settled(order)["runs"][0]["parked"]
    (stack.folder / "down").unlink()
    return order


def paused(stack):
    cart = stack.send("carts", {})
    until(lambda: stack.get(f"triggers/{cart}")["status"] == "SCHEDULED")
    return cart


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_status_shows_each_step_and_the_result_with_its_digits(stack):
    order = parked(stack)
    shown = stack.cli("status", order)
    steps = r"customer +ran +\d.*\n +gift +passed over\n +notice +failed +\d.*down is down"
    assert re.search(steps, shown), shown
    replay = stack.cli("replay", order).split()[2]
    shown = stack.cli("status", replay, "--wait", 30)
    assert re.search(r"customer +from the journal\n.*\n +notice +ran +\d", shown), shown
    assert '"price": 19.90' in shown and not {"\x1b", "\x9b"} & set(shown)
    assert '"price": 19.90' in stack.cli("status", replay, "--json")


def test_a_replay_from_the_start_repeats_what_is_in_the_journal(stack, erp):
    first, second, before = parked(stack), parked(stack), len(erp.requests)
    asked = stack.cli("replay", "--flow=orders", "--status=error", "--from-start", ok=False)
    assert "Replay 2 triggers from the start?" in asked
    stack.settled(stack.cli("replay", first, "--from-start").split()[2])
    with Client(stack.url, ADMIN_TOKEN) as client:
        (replay,) = client.replay(ids=[second], from_start=True).items[0].trigger_ids
        price = client.trigger(replay, wait=30).result["price"]
    assert (type(price), str(price)) == (Decimal, "19.90")
    assert len(erp.requests) == before + 2


def test_run_says_what_it_waits_for_and_prints_the_result(stack):
    waiting = stack.start("run", "carts", "--set", "cart=7", "--wait")
    waits = 'It waits for a delivery to "payments" in step "paid", until 20'
    until(lambda: waits in stack.output())
    cart = stack.get("triggers", flow="carts", status="SCHEDULED")["items"][0]["id"]
    assert waits in stack.cli("status", cart)
    assert re.search(r"PAUSED\ncarts .* 1\n", stack.cli("flows"))
    metrics = stack.http.get("/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}).text
    assert 'tidegate_paused{flow="carts"} 1.0' in metrics
    assert 'tidegate_paused{flow="orders"} 0.0' in metrics

    body, headers = '{"cart": 7, "amount": 5.50}', {"Content-Type": "application/json"}
    payment = stack.send("payments", content=body, headers=headers)
    assert waiting.wait(30) == 0
    assert stack.output().count(waits) == 1
    assert 'is SUCCESS\nResult: {\n  "cart": 7,\n  "amount": 5.50\n}' in stack.output()
    assert re.search(r"paid +paused\n1, resumed ", stack.cli("status", cart))
    assert 'flows that wait for a delivery to "payments"' in stack.cli("status", payment)


def test_a_webhook_that_is_only_waited_for_says_by_which_flows(stack, page):
    webhook = stack.get("webhooks/payments")
    assert (webhook["flows"], webhook["awaitedBy"]) == ([], ["carts"])
    assert stack.get("webhooks/carts")["awaitedBy"] == []
    listed = stack.cli("webhooks")
    assert "AWAITED BY" in listed and re.search(r"/hooks/payments +carts ", listed)
    page.goto("/webhooks")
    expect(page.locator("tr", has_text="payments")).to_contain_text("awaited by carts")
    page.goto("/webhooks/payments")
    expect(page.locator(".facts")).to_contain_text("Awaited bycarts")
    expect(page.locator(".facts")).not_to_contain_text("Flows")
    for _ in range(20):
        keyless = stack.send("payments", {"card": 1})
    page.goto(f"/triggers/{keyless}")
    expect(page.locator(".note")).to_contain_text("wait for a delivery to payments")
    until(lambda: "in its latest deliveries, so they end no pause" in stack.findings())


def test_the_console_leads_from_a_flow_to_a_paused_trigger_and_discards_it(stack, page):
    cart = paused(stack)
    page.goto("/flows/carts")
    expect(page.locator("#steps li")).to_have_text(
        [
            "paid waits for a delivery to payments pause key ${cart} timeout 3d",
            "remind shop:mark unless ${steps.paid}",
            "rest sleeps 1ms pause",
        ],
        use_inner_text=True,
    )
    assert fits(page)
    page.locator("#paused").get_by_role("link", name="1").click()
    page.get_by_title(cart).click()
    expect(page.locator(".note")).to_contain_text(
        "paid, and waits for a matching delivery to payments"
    )
    until_time = stack.get(f"triggers/{cart}")["runs"][0]["pause"]["until"]
    assert page.locator(".note time").get_attribute("datetime")[:19] == until_time[:19]
    page.get_by_role("button", name="Discard").click()
    expect(page.locator("h1")).to_contain_text("SKIPPED")
    assert stack.get("flows/carts")["paused"] == 0


@pytest.mark.parametrize(
    ("button", "customer"), [("Replay", "from the journal"), ("Replay from the start", r"\d")]
)
def test_the_console_shows_steps_and_replays_either_way(stack, page, button, customer):
    page.goto(f"/triggers/{parked(stack)}")
    expect(page.locator(".steps .failed")).to_contain_text("notice failed")
    assert fits(page)
    page.questions.clear()
    page.get_by_role("button", name=button, exact=True).click()
    expect(page.locator(".result")).to_contain_text('"price": 19.90')
    assert ("are done again" in "".join(page.questions)) == (button != "Replay")
    assert page.locator("#injected").count() == 0
    steps = [rf"customer\s+{customer}", r"gift\s+passed over", r"notice\s+\d"]
    expect(page.locator(".steps > li")).to_have_text(list(map(re.compile, steps)))
    page.get_by_role("link", name="Its run").click()
    expect(page.locator(".cycle .steps > li")).to_have_text(list(map(re.compile, steps)))


def test_only_the_latest_of_many_attempts_are_shown(stack, page):
    failing = stack.send("stubborn", {"do": "fail"})
    assert len(stack.settled(failing)["attempts"]) == 22
    shown = stack.cli("status", failing)
    assert re.findall(r"^(\d+) +20.* failed ", shown, re.M) == list(map(str, range(13, 23)))
    assert "the last 10 of 22 attempts" in shown
    page.goto(f"/triggers/{failing}")
    expect(page.locator("#timeline")).to_contain_text("in stubborn that are left out here: 2")
    expect(page.locator(".attempt").first).to_contain_text("Attempt 3")
