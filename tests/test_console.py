"""The console in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness.browser import chromium, sign_in
from tests.harness.stack import ADMIN_TOKEN, DESCRIBE, flow, url_flow

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script><b id=injected>"
PROJECT = (
    flow("stops")
    + flow("parks", 'on_error = "park"')
    + flow("hangs")
    + flow("marked", 'on_error = "park"', f'description = "{MARKUP}"')
    + flow("guarded").replace("public = true", 'token = "the-first-token"')
    + url_flow(
        "report",
        'variables.days = { type = "number", default = 7 }',
        'variables.sheet = { type = "file", public = true }',
        steps=DESCRIBE,
    )
)


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(PROJECT).up()


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visitor(browser, stack):
    """A page that must meet no script error, policy violation, alert or other host."""
    faults = []
    with browser.new_context(base_url=stack.url) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(stack.url) or faults.append(sent.url))
        page.on("dialog", lambda d: (d.type == "confirm" or faults.append(d.message), d.accept()))
        yield page
    assert faults == []


@pytest.fixture
def page(visitor):
    visitor.goto("/")
    sign_in(visitor)
    expect(visitor.get_by_role("heading", name="Overview")).to_be_visible()
    return visitor


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def failing(stack, hook):
    (stack.folder / hook).touch()
    trigger_id = stack.send(hook, {"do": "fail", "while": hook, "text": "the ERP is down"})
    stack.settled(trigger_id)
    (stack.folder / hook).unlink()
    return trigger_id


def test_signing_in_leads_to_the_page_that_was_asked_for(visitor):
    visitor.goto("/flows/report")
    sign_in(visitor, "wrong")
    expect(visitor.get_by_role("alert")).to_have_text("That is not the admin token.")
    sign_in(visitor)
    expect(visitor.locator("h1")).to_contain_text("report")
    assert visitor.evaluate("document.cookie") == ""
    press(visitor, "Sign out")
    expect(visitor.locator("h1")).to_have_text("Sign in")
    assert visitor.request.get("/api/flows").status == 401


def test_a_session_writes_only_with_its_csrf_token(page, stack):
    assert page.request.get("/api/flows").status == 200
    assert page.request.post("/api/flows/report/deactivate").status == 403
    assert stack.get("flows/report")["active"]
    policy = page.request.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


@pytest.mark.parametrize("to", ["//example.com", "https://example.com", "/\\example.com"])
def test_signing_in_never_leads_to_another_host(stack, to):
    reply = stack.http.post("/sign-in", data={"token": ADMIN_TOKEN, "to": to})
    stack.http.cookies.clear()
    assert reply.headers["location"] == "/"


def test_a_stopped_flow_appears_live_says_why_and_resumes(page, stack):
    trigger_id = failing(stack, "stops")
    alert = page.locator(".alert", has_text="stops has stopped")
    expect(alert).to_contain_text("the ERP is down")
    alert.get_by_role("button", name="Activate").focus()
    page.keyboard.press("Enter")
    expect(alert).to_have_count(0)
    assert stack.settled(trigger_id)["status"] == "SUCCESS"


def test_a_flow_runs_with_one_shot_values_a_file_and_a_time(page, stack):
    page.goto("/flows/report")
    page.get_by_label("days number").fill("3")
    sheet = {"name": "a.csv", "mimeType": "text/csv", "buffer": b"1;2"}
    page.get_by_label("sheet").set_input_files(sheet)
    page.get_by_label("Run as at").fill("2026-03-01T09:30")
    press(page, "Run")
    expect(page.locator("h1")).to_contain_text("SUCCESS")
    seen = stack.seen(page.url.rpartition("/")[2])
    assert seen["variables"]["days"] == 3
    assert "a.csv" in str(seen)
    assert "2026-03-01" in str(seen)


@pytest.mark.parametrize(
    ("mode", "key", "value"),
    [
        ("Interval", "every", "2h"),
        ("Days and times", "times", "monday=9:00"),
        ("Cron", "cron", "5 4 1 1 *"),
    ],
)
def test_a_schedule_is_previewed_and_saved(page, stack, mode, key, value):
    page.goto("/flows/report")
    page.locator("#schedule .choices label", has_text=mode).click()
    page.locator(f"[name={key}]").fill("nonsense")
    expect(page.locator("#schedule .error")).to_contain_text("nonsense")
    page.locator(f"[name={key}]").fill(value)
    expect(page.locator("#preview li").first).to_be_visible()
    press(page, "Save the schedule")
    expect(page.locator("#live")).to_contain_text("Next run")
    assert stack.get("flows/report")["definition"]["schedule"][key] == value
    assert stack.admin("DELETE", "flows/report/schedule").is_success


def test_parked_triggers_are_replayed_and_discarded(page, stack):
    first, second = failing(stack, "parks"), failing(stack, "parks")
    page.goto(f"/triggers/{first}")
    press(page, "Replay")
    expect(page.locator("h1")).to_contain_text("SUCCESS")
    assert stack.get(f"triggers/{page.url.rpartition('/')[2]}")["replayOf"] == first
    page.goto("/triggers?flow=parks&status=ERROR")
    press(page, "Discard all")
    expect(page.locator("#notice")).to_have_text("Discarded: 1")
    assert stack.get(f"triggers/{second}")["status"] == "SKIPPED"


def test_a_run_is_cancelled(page, stack):
    trigger_id = stack.send("hangs", {"do": "hang"})
    page.goto(f"/runs/{stack.running(trigger_id)}")
    press(page, "Cancel the run")
    expect(page.locator("h1")).to_contain_text("CANCELLED")
    assert stack.settled(trigger_id)["status"] == "CANCELLED"


def test_a_token_is_rotated(page, stack):
    page.goto("/webhooks/guarded")
    press(page, "Rotate the token")
    expect(page.locator("#new-token")).to_be_visible()
    token = page.locator("#new-token code").inner_text()
    assert stack.http.post("/hooks/guarded?t=the-first-token").status_code == 401
    assert stack.send("guarded", params={"t": token})
    expect(page.locator("#live-history")).to_contain_text("401")


def test_markup_stays_text_and_every_page_fits_a_phone(page, stack):
    printed = stack.send("marked", {"do": "print", "text": MARKUP}, headers={"X-Note": MARKUP})
    failed = stack.send("marked", {"do": "fail", "text": MARKUP})
    uploaded = stack.called("report", files={"sheet": (MARKUP.replace("/", ""), b"1")})
    run_id = stack.settled(printed)["runs"][0]["runId"]
    stack.settled(failed), stack.settled(uploaded)
    page.set_viewport_size({"width": 360, "height": 740})
    marked = ["/", "/runs", "/triggers", "/flows/marked", "/webhooks/marked", f"/runs/{run_id}"]
    marked += [f"/triggers/{one}" for one in (printed, failed, uploaded)]
    for path in [*marked, "/flows", "/webhooks", "/flows/report"]:
        assert page.goto(path).status == 200
        if path in marked:
            expect(page.locator("main")).to_contain_text("<img src=x onerror=alert(1)>")
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert page.locator("#injected, main img, main script").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).color")
        return sum(map(int, re.findall(r"\d+", colour)))

    on_light = brightness()
    page.emulate_media(color_scheme="dark")
    assert brightness() > on_light
    press(page, "Light / dark")
    page.reload()
    assert brightness() == on_light


def test_an_unknown_name_gets_a_page_that_says_so(page):
    assert page.goto("/flows/reprot").status == 404
    expect(page.locator("main")).to_contain_text('did you mean "report"')
