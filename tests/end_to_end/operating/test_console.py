"""The console in a real browser."""

import re
import time
from datetime import datetime

import pytest
from playwright.sync_api import expect

from tests.harness.browser import chromium, press, sign_in, slow_down, visit
from tests.harness.stack import ADMIN_TOKEN, DESCRIBE, flow, url_flow
from tests.harness.waiting import until

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script><b id=injected>"
PROJECT = (
    flow("stops")
    + flow("parks", 'on_error = "park"')
    + flow("hangs")
    + flow("many", "concurrency = 10")
    + flow("keyed", 'retry = { for = "1d", delay = "1h" }', webhook='key = "json:key"')
    + flow("pair")
    + f'[flows.pair_too]\nwebhook = "pair"\nsteps = {DESCRIBE}\n'
    + flow("mixed", 'on_error = "park"')
    + url_flow("timed", 'schedule = { every = "9h" }').replace(
        "public = true", 'token = "the-first-token"'
    )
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
    with visit(browser, stack) as page:
        yield page


@pytest.fixture
def page(visitor):
    visitor.goto("/")
    sign_in(visitor)
    expect(visitor.get_by_role("heading", name="Overview")).to_be_visible()
    return visitor


def failing(stack, hook):
    (stack.folder / hook).touch()
    trigger_id = stack.send(hook, {"do": "fail", "while": hook, "text": "the ERP is down"})
    stack.settled(trigger_id)
    (stack.folder / hook).unlink()
    return trigger_id


def test_signing_in_leads_to_the_page_that_was_asked_for(visitor):
    asked = "/flows/report?span=week&note=a%26b+%C3%BC"
    visitor.goto(asked)
    sign_in(visitor, "wrong")
    expect(visitor.get_by_role("alert")).to_have_text("That token does not sign anyone in.")
    sign_in(visitor)
    expect(visitor.locator("h1")).to_contain_text("report")
    assert visitor.url.endswith(asked)
    assert visitor.evaluate("document.cookie") == ""
    cookies = visitor.context.cookies()
    press(visitor, "Sign out")
    expect(visitor.locator("h1")).to_have_text("Sign in")
    visitor.context.add_cookies(cookies)
    assert visitor.request.get("/api/flows").status == 401


def test_a_session_writes_only_with_its_csrf_token(page, stack):
    assert page.request.get("/api/flows").status == 200
    assert page.request.post("/api/flows/report/deactivate").status == 403
    assert stack.get("flows/report")["active"]
    policy = page.request.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


@pytest.mark.parametrize(
    "to",
    ["//example.com", "https://example.com", "/\\example.com", "//example.com?a", "/?a\r\nb: c"],
)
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
    expect(page.locator("#live")).to_be_focused()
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


def test_the_previewed_times_of_an_interval_are_those_that_fire(page, stack):
    def previewed():
        expect(page.locator("#preview strong")).to_contain_text("5 hours")
        return [
            line[4:].replace(" ", "T") for line in page.locator("#preview li").all_inner_texts()
        ]

    def a_second_passes():
        second = int(time.time())
        until(lambda: int(time.time()) > second)

    page.goto("/flows/mixed")
    page.locator("#schedule .choices label", has_text="Interval").click()
    page.locator("[name=every]").fill("5h")
    shown = previewed()
    page.get_by_label("Deliveries for each tick").fill("40")
    a_second_passes()
    press(page, "Save the schedule")
    expect(page.locator("#notice")).to_have_text("Saved")
    saved = stack.get("flows/mixed")
    assert (saved["nextRun"][:19], saved["definition"]["maxCycles"]) == (shown[0], 40)
    page.reload()
    assert previewed() == shown
    assert stack.admin("DELETE", "flows/mixed/schedule").is_success
    # This one's interval counts from when its file was applied.
    flow = stack.get("flows/timed")
    again = stack.post("schedules/preview?flow=timed", json=flow["definition"]["schedule"])
    assert datetime.fromisoformat(again["next"][0]) == datetime.fromisoformat(flow["nextRun"])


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


def test_one_of_a_runs_cycles_is_cancelled_and_then_all(page, stack):
    stack.post("flows/many/deactivate")
    ids = [stack.send("many", {"do": "hang"}) for _ in range(3)]
    stack.post("flows/many/activate")
    (run_id,) = {stack.running(trigger_id) for trigger_id in ids}
    page.goto(f"/runs/{run_id}")
    press(page.locator(f"#cycle-{ids[1]}"), "Cancel this cycle")
    expect(page.locator("#notice")).to_have_text("Cancelled")
    statuses = [stack.get(f"triggers/{trigger_id}")["status"] for trigger_id in ids]
    assert statuses == ["RUNNING", "CANCELLED", "RUNNING"]
    press(page, "Cancel all")
    expect(page.locator("h1")).to_contain_text("CANCELLED")
    assert {stack.settled(trigger_id)["status"] for trigger_id in ids} == {"CANCELLED"}


def test_a_held_key_stays_text_and_its_later_trigger_leads_to_the_retry(page, stack):
    key = f'"{MARKUP}'
    (stack.folder / "keyed").touch()
    stack.send("keyed", {"key": key, "do": "permanent", "while": "keyed"})
    later = stack.settled(stack.send("keyed", {"key": key}))["id"]
    page.goto("/flows/keyed")
    expect(page.locator("#held .key")).to_have_text(key)
    expect(page.locator("#injected")).to_have_count(0)
    page.goto(f"/triggers/{later}")
    expect(page.locator(".actions button")).to_have_text(["Discard", "Erase"])
    page.locator("dt:text('Waits behind') + dd a").click()
    expect(page.locator(".actions button")).to_have_text(["Retry", "Discard", "Erase"])
    (stack.folder / "keyed").unlink()
    press(page, "Retry")
    expect(page.locator("h1")).to_contain_text("SUCCESS")
    assert stack.settled(later)["status"] == "SUCCESS"


def test_a_trigger_that_waits_for_a_retry_is_tried_now(page, stack):
    page.goto(f"/triggers/{stack.send('keyed', {'key': 1, 'do': 'flaky', 'times': 1})}")
    press(page, "Retry")
    expect(page.locator("h1")).to_contain_text("SUCCESS")


@pytest.mark.parametrize("button", ["Cancel the run", "Cancel"])
def test_a_cancel_that_is_confirmed_late_spares_the_next_delivery(page, stack, button):
    stack.post("flows/hangs/deactivate")
    for name in ("slow", "next"):
        (stack.folder / name).touch()
    slow, following = (stack.send("hangs", {"do": "hang", "while": n}) for n in ("slow", "next"))
    stack.post("flows/hangs/activate")
    run_id = stack.running(slow)
    page.goto(f"/triggers/{slow}" if button == "Cancel" else f"/runs/{run_id}")
    page.meanwhile = lambda: ((stack.folder / "slow").unlink(), stack.running(following))
    press(page, button)
    expect(page.locator("#notice")).to_contain_text("already ended SUCCESS; nothing was cancelled")
    (stack.folder / "next").unlink()
    assert stack.settled(following)["status"] == "SUCCESS"


def test_a_shared_trigger_is_discarded_and_replayed_for_one_flow(page, stack):
    stack.post("flows/pair_too/deactivate")
    trigger_id = failing(stack, "pair")
    page.goto(f"/triggers/{trigger_id}")
    press(page, "Discard for pair")
    expect(page.locator("#notice")).to_have_text("Discarded")
    runs = stack.get(f"triggers/{trigger_id}")["runs"]
    assert {run["flow"]: run["status"] for run in runs} == {"pair": "SKIPPED", "pair_too": "QUEUED"}
    replays = []
    for _ in range(2):
        page.goto(f"/triggers/{trigger_id}")
        press(page, "Replay for pair")
        expect(page.locator("#live")).to_contain_text("Replay of")
        replays.append(page.url.rpartition("/")[2])
    assert page.questions[:2] == ["Discard this trigger for pair?", "Replay this trigger for pair?"]
    assert f"already replayed as {replays[0]} for pair" in page.questions[2]
    assert replays[0] != replays[1]


def test_replay_all_acts_on_the_filter_that_is_shown(page, stack):
    failing(stack, "mixed")
    good = [stack.settled(stack.send("mixed"))["id"] for _ in range(2)]
    page.goto("/triggers?flow=mixed&status=ERROR")
    slow_down(page)
    page.get_by_label("Status").select_option("SUCCESS")
    press(page, "Replay all")
    expect(page.locator("#notice")).to_have_text("Replayed: 2")
    assert page.questions == ["Replay 2 triggers?\nFilter: flow mixed, status SUCCESS"]
    expect(page.locator("#live")).not_to_contain_text("ERROR")
    replayed = [t["replayOf"] for t in stack.get("triggers", flow="mixed")["items"]]
    assert list(filter(None, replayed)) == good[::-1]


def test_a_stale_schedule_form_is_a_conflict_and_its_own_changes_are_none(page, stack):
    def saved():
        return stack.get("flows/timed/schedule")["every"]

    def save(every):
        page.locator("[name=every]").fill(every)
        press(page, "Save the schedule")

    page.goto("/flows/timed")
    press(page, "Rotate the token")
    expect(page.locator("#new-token")).to_be_visible()
    for every in ("8h", "7h"):
        with page.expect_response("**/timed/schedule"):
            save(every)
        assert saved() == every
    stack.admin("PUT", "flows/timed/schedule", json={"every": "6h"})
    save("5h")
    expect(page.locator("#schedule .error")).to_contain_text("has changed since you loaded it")
    assert saved() == "6h"


def click_on_and_on(page, name):
    """Single clicks, for longer than an answer takes, and until the next page has come."""
    page.get_by_role("button", name=name, exact=True).evaluate(
        "button => setInterval(() => button.click(), 20)"
    )


def test_run_and_replay_start_once_however_often_they_are_clicked(page, stack):
    before = len(stack.get("triggers", flow="timed")["items"])
    slow_down(page)
    page.goto("/flows/timed")
    click_on_and_on(page, "Run")
    expect(page.locator("h1")).to_contain_text("SUCCESS")
    click_on_and_on(page, "Replay")
    expect(page.locator("#live")).to_contain_text("Replay of")
    assert len(stack.get("triggers", flow="timed")["items"]) == before + 2


def test_run_is_safe_to_press_again_when_its_answer_was_lost(page, stack):
    answers = []
    page.goto("/flows/timed")
    page.route("**/runs", lambda sent: (answers.append(sent.fetch().json()), sent.abort()), times=1)
    press(page, "Run")
    expect(page.locator("#run .error")).to_contain_text("The gateway did not answer")
    press(page, "Run")
    page.wait_for_url(f"**/triggers/{answers[0]['triggerId']}")


def test_the_second_click_of_a_double_click_rotates_nothing(page, stack):
    page.goto("/flows/timed")
    press(page, "Rotate the token")
    expect(page.locator("#new-token")).to_be_visible()
    expect(page.locator("[aria-busy]")).to_have_count(0)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert len(page.questions) == 1
    assert stack.called("timed", t=page.locator("#new-token code").inner_text())


def test_a_token_is_rotated_and_copied(page, stack):
    def copied(label):
        page.locator("#notice").evaluate("notice => notice.textContent = ''")
        press(page, f"Copy: {label}")
        expect(page.locator("#notice")).to_contain_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto("/webhooks/guarded")
    assert copied("URL") == f"{stack.url}/hooks/guarded?t=TOKEN"
    expect(page.locator("#notice")).to_have_text("Copied. Put the token in place of TOKEN.")
    press(page, "Rotate the token")
    token = copied("New token")
    assert stack.http.post(copied("URL")).status_code == 200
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
    marked = [
        "/",
        "/failures",
        "/runs",
        "/triggers",
        "/flows/marked",
        "/webhooks/marked",
        f"/runs/{run_id}",
    ]
    marked += [f"/triggers/{one}" for one in (printed, failed, uploaded)]
    for path in [*marked, "/flows", "/webhooks", "/flows/report", "/acts"]:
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
