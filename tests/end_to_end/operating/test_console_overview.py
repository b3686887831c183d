"""How the console answers "is all well?" for a project with hundreds of flows."""

import contextlib
import html
import re
from datetime import datetime
from urllib.parse import parse_qsl
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.harness.brokers import new_broker
from tests.harness.browser import chromium, press, sign_in, slow_down, visit
from tests.harness.stack import ADMIN_TOKEN, flow, url_flow
from tests.harness.waiting import until

LONG = "a_flow_with_a_very_long_name_that_has_no_place_to_break_at_all"
IDLE = [f"idle_{number:03}" for number in range(300)]
PROJECT = (
    """timezone = "Asia/Tokyo"
[users]
support = { token = "token-of-support", role = "viewer", payloads = false }
viewer = { token = "token-of-viewer", role = "viewer" }
ada = { token = "token-of-ada-the-operator", role = "operator" }
[flows.nightly]
schedule = { cron = "0 3 1 1 *" }
steps = [{ command = ["sh", "-c", "test ! -e broken"] }]
"""
    + "".join(f'[flows.{name}]\nsteps = [{{ python = "scripted:step" }}]\n' for name in IDLE)
    + flow("stops")
    + flow(LONG)
    + flow("parks", 'on_error = "park"', "concurrency = 8", webhook='labels.order = "json:n"')
    + flow("keyed", webhook='key = "json:n"')
    + flow("guarded", webhook="max_body = 4").replace(
        "public = true", 'token = "the-webhooks-token"'
    )
    + url_flow("called", 'schedule = { every = "9h" }')
    + url_flow("asks", "variables.shop = { required = true }")
)


@pytest.fixture(scope="module")
def stack(module_project, tmp_path_factory):
    with contextlib.closing(new_broker(tmp_path_factory.mktemp("broker"))) as broker:
        made = module_project(PROJECT)
        made.broker, made.services = broker, made.serve_all(broker)
        yield made


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def page(browser, stack):
    with visit(browser, stack) as opened:
        opened.goto("/sign-in?to=/acts")
        sign_in(opened, "token-of-ada-the-operator")
        expect(opened.locator("#user")).to_have_text("ada")
        yield opened


def source(stack, path, token=ADMIN_TOKEN):
    reply = stack.http.get(path, headers={"Authorization": f"Bearer {token}"})
    assert reply.status_code == 200, reply.text
    return reply.text


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def text(stack, path):
    return words(source(stack, path))


def alerts(stack, path="/"):
    found = re.findall(r'class="alert .*?<h2[^>]*>(.*?)</h2>', source(stack, path), re.DOTALL)
    return list(map(words, found))


def test_a_schedule_whose_run_failed_is_not_well_until_one_succeeds(stack):
    until(lambda: alerts(stack) == ["All is well"])
    (stack.folder / "broken").touch()
    stack.settled(stack.post("flows/nightly/runs")["triggerId"])
    until(lambda: alerts(stack) == ["nightly fails on its schedule"])
    assert "flow nightly runs on a schedule, and its last run failed" in stack.findings()
    assert re.search(
        r"1 of 308 flows .* nightly .* active ERROR", text(stack, "/flows?state=failing")
    )
    (stack.folder / "broken").unlink()
    stack.settled(stack.post("flows/nightly/runs")["triggerId"])
    until(lambda: alerts(stack) == ["All is well"])
    for span in ("hour", "day", "week"):
        shown = text(stack, f"/flows/nightly?span={span}")
        assert f"2 cycles in the last {span}" in shown
        assert f"1 failed cycles in the last {span}" in shown
    assert "0 cycles in the last hour" in text(stack, "/flows/called")


def test_times_are_in_the_projects_zone_with_the_year_if_it_is_another(stack):
    now = datetime.now(ZoneInfo("Asia/Tokyo"))
    next_run = datetime.fromisoformat(stack.get("flows/nightly")["nextRun"])
    year = "" if next_run.year == now.year else f" {next_run.year}"
    shown = text(stack, "/flows/nightly")
    assert f"Next run Jan 1{year}, 03:00:00 JST" in shown
    assert "Times are in Asia/Tokyo" in shown


def test_failures_come_before_switched_off_flows(stack):
    for name in ["called", *IDLE[:9]]:
        stack.post(f"flows/{name}/deactivate")
    for name in ("stops", LONG):
        stack.settled(stack.send(name, {"do": "fail", "text": "the ERP is down " * 30}))
    assert set(alerts(stack)[:2]) == {"stops has stopped", f"{LONG} has stopped"}
    assert re.search("12 things need attention .* 6 more", text(stack, "/"))
    table = source(stack, "/").partition('id="flows"')[2]
    assert table.index("/flows/stops") < table.index("/flows/idle_")
    assert len(alerts(stack, "/?all=true")) == 12
    assert "refused with 409. Its schedule's ticks are dropped" in text(stack, "/flows/called")
    assert stack.call("called").status_code == 409
    assert "Deliveries are stored, and wait." in text(stack, "/flows/stops")


def test_flows_are_searched_filtered_sorted_and_counted(page, stack):
    names = page.locator("td.name > a")
    page.goto("/flows")
    expect(page.locator("#count")).to_have_text("308 flows")
    slow_down(page)
    page.get_by_role("searchbox", name="Name").press_sequentially("IDLE_00")
    page.get_by_label("State").select_option("inactive")
    expect(names).to_have_text(IDLE[:9])
    expect(page.locator("#count")).to_have_text("9 of 308 flows")
    slow_down(page, 0)
    page.reload()
    expect(names).to_have_text(IDLE[:9])
    page.goto("/flows?q=idle")
    page.get_by_role("link", name="Next").click()
    expect(names).to_have_text(IDLE[50:100])
    stack.send("stops")
    assert re.search(r"Done stops webhook", text(stack, "/flows?sort=waiting"))
    assert re.search(rf"Done {LONG} webhook", text(stack, "/flows?sort=latest"))
    assert "2 of 308 flows" in text(stack, "/flows?starts=schedule")
    assert "301 to 308 of 308" in text(stack, "/flows?cursor=9000")
    assert stack.admin("GET", "../flows?cursor=zzz").status_code == 400


def test_a_group_of_failures_is_taken_whole_and_once_from_two_tabs(page, stack):
    (stack.folder / "down").touch()
    errors = [f"order {n} is unknown" if n % 5 else "the ERP is down" for n in range(60)]
    sent = [
        stack.send("parks", {"do": "fail", "while": "down", "text": error, "n": n})
        for n, error in enumerate(errors)
    ]
    held = [stack.send("keyed", {"do": "permanent", "while": "down", "n": n}) for n in (1, 2)]
    for one in [*sent[-8:], *held]:
        stack.settled(one)
    page.goto("/")
    page.locator("#parked-parks").get_by_role("link", name="Review").click()
    groups = page.locator(".group")
    expect(groups.locator("h2")).to_have_text(
        ["48 triggers parked in parks", "12 triggers parked in parks"]
    )
    link = groups.last.get_by_role("link", name="12 triggers").get_attribute("href")
    linked = dict(parse_qsl(link.removeprefix("/triggers?")))
    assert [one["id"] for one in stack.get("triggers", **linked)["items"]] == sent[::5][::-1]
    (stack.folder / "down").unlink()

    # This tab gets no live updates, so its buttons outlast their group.
    other = page.context.new_page()
    other.route(
        "**/failures",
        lambda sent: sent.continue_() if sent.request.is_navigation_request() else sent.abort(),
    )
    other.goto("/failures")
    press(groups.last, "Replay all")
    expect(page.locator("#notice")).to_have_text("Replayed: 12")
    assert re.match(r"Replay 12 triggers\?\nFlow parks, parked: .*ERP is down", page.questions[0])
    press(other.locator(".group", has_text="ERP is down"), "Replay all")
    expect(other.locator("#notice")).to_have_text("There is nothing to replay.")
    other.close()

    page.goto("/failures")
    press(groups.filter(has_text="keyed"), "Retry all")
    expect(page.locator("#notice")).to_have_text("Retried: 2")
    until(lambda: {stack.get(f"triggers/{one}")["status"] for one in held} == {"SUCCESS"})
    press(groups.filter(has_text="is unknown"), "Discard all")
    expect(page.locator("#notice")).to_have_text("Discarded: 48")
    page.goto("/acts")
    page.get_by_label("Person").fill("ada")
    expect(page.locator("tbody strong")).to_have_text(["discard", "retry", "replay"])
    expect(page.locator("tbody tr").first).to_contain_text("and 47 more")


def test_a_live_update_keeps_the_selection_the_scroll_position_and_the_focus(page, stack):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/")
    alert = page.locator("#inactive-stops")
    alert.get_by_role("button", name="Activate").focus()
    reason = alert.locator(".reason")
    reason.evaluate("p => { getSelection().selectAllChildren(p); p.scrollTop = 20 }")
    waiting = stack.get("flows/stops")["waiting"]
    stack.send("stops")
    stack.post("flows/idle_000/activate")
    expect(alert).to_contain_text(f"Waiting: {waiting + 1}")
    assert "the ERP is down" in page.evaluate("String(getSelection())")
    assert reason.evaluate("p => p.scrollTop") == 20
    expect(alert.get_by_role("button", name="Activate")).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    row = page.locator("#flows tr", has_text=LONG)
    row.scroll_into_view_if_needed()
    expect(row.get_by_text("inactive")).to_be_in_viewport(ratio=1)

    page.goto(f"/triggers/{stack.send(LONG)}")
    expect(page.get_by_role("button", name=f"Activate {LONG}")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.goto("/acts")
    latest = page.locator("tbody strong").first
    latest.evaluate("word => getSelection().selectAllChildren(word)")
    stack.post("flows/idle_000/deactivate")
    expect(latest).to_have_text("deactivate")
    assert page.evaluate("String(getSelection())") == "activate"


def test_a_removed_flows_page_says_so(page, stack):
    page.goto("/flows/asks")
    expect(page.locator("#run label").first).to_contain_text("required")
    assert stack.admin("DELETE", "flows/asks").is_success
    expect(page.locator("main")).to_contain_text('There is no flow "asks"')


def test_each_role_is_offered_only_what_it_may_do(stack):
    stack.settled(stack.send("keyed", {"do": "permanent", "n": 3}))
    paths = ["/", "/flows", "/flows/keyed", "/flows/stops", "/flows/called", "/webhooks/guarded"]

    def offered(token):
        pages = "".join(source(stack, path, token) for path in paths)
        posts = re.findall(r'(?:data-post|action)="/api/[^"?]*/(\w+)[?"]', pages)
        return set(posts), 'href="/failures' in pages, "the ERP is down" in pages

    operating = {"activate", "deactivate", "retry", "discard", "runs"}
    assert offered("token-of-support") == (set(), False, False)
    assert offered("token-of-viewer") == (set(), True, True)
    assert offered("token-of-ada-the-operator") == (operating, True, True)
    assert offered(ADMIN_TOKEN) == (operating | {"token", "schedule"}, True, True)


def test_two_reasons_for_refusals_do_not_push_out_a_third(stack):
    stack.http.post("/hooks/guarded?t=the-webhooks-token", content=b"too long")
    for _ in range(15):
        stack.http.post("/hooks/guarded")
        stack.http.post("/hooks/guarded?t=wrong")
    refusals = stack.get("webhooks/guarded")["refusals"]
    assert [one["count"] for one in refusals] == [15, 15, 1], refusals


def test_a_missing_service_or_broker_comes_first(stack):
    for name in ("runner", "scheduler"):
        stack.services[name].kill()
    missing = [
        "No scheduler is running, so schedules and delayed triggers do not fire",
        "No runner is running, so no step runs",
    ]
    until(lambda: alerts(stack)[:2] == missing)
    stack.broker.kill()
    until(lambda: alerts(stack)[0].startswith("Senders get 503"))
