"""The Shopify example as its README runs it, with the console in a real browser."""

import shutil
import sys

from playwright.sync_api import expect

from tests.harness import ROOT
from tests.harness.browser import chromium, sign_in
from tests.harness.waiting import free_port, listening, until


def test_one_customers_order_is_held_while_all_others_pass_and_the_console_frees_it(project):
    stack, port = project(env={"SHOPIFY_SECRET": "a-secret-1", "ERP_KEY": "a-key-123"}), free_port()
    shutil.copytree(ROOT / "examples" / "shopify_to_erp", stack.folder, dirs_exist_ok=True)
    stack.write((stack.folder / "tidegate.toml").read_text().replace(":9090", f":{port}"))
    stack.start("erp.py", port, command=[sys.executable])
    stack.up()
    until(lambda: listening(port))
    assert stack.start("send_orders.py", stack.url, command=[sys.executable]).wait(60) == 0

    def booked(count):
        return stack.get("flows/send_order")["counts"]["SUCCESS"] == count

    def orders_of(customer):
        start = f"customer C-{customer}, order "
        lines = stack.output().splitlines()
        return [int(x.removeprefix(start).split(":")[0]) for x in lines if x.startswith(start)]

    # One at a time, they would take 75 seconds.
    until(lambda: booked(147), 30)
    for n in range(1, 51):
        assert orders_of(1000 + n) == ([7] if n == 7 else [n, n + 50, n + 100])
    assert len(until(lambda: stack.get("triggers", flow="raise_alarm")["items"])) == 1

    with chromium() as browser:
        page = browser.new_page(base_url=stack.url)
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto("/")
        sign_in(page)
        page.get_by_role("link", name="See the keys").click()
        row = page.locator("#held tbody tr")
        key, _, error, attempts, behind = (row.locator("td").nth(n) for n in range(5))
        expect(key).to_have_text("1007")
        expect(error).to_contain_text("answered 422")
        expect(behind).to_have_text("2")
        row.get_by_role("button", name="Retry").click()
        expect(attempts).to_have_text("2")
        row.get_by_role("button", name="Discard").click()
        expect(row).to_have_count(0)
    until(lambda: booked(149))
    assert orders_of(1007) == [7, 7, 57, 107]
    # The retry of order 7 took its customer from the journal.
    assert stack.output().count("customer C-1007: saved") == 3
    assert stack.output().count("chat: Order SO-") == 149
    latest = stack.get("triggers", flow="send_order", limit=1)["items"][0]["id"]
    assert stack.settled(latest)["result"] == {"erpCustomer": "C-1050", "erpOrder": "SO-150"}
