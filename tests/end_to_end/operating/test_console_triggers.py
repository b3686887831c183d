"""How the console answers what has happened to a trigger: search, list, timeline and payload."""

import html
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect

from tests.harness.browser import chromium, sign_in
from tests.harness.stack import ADMIN_TOKEN, DESCRIBE, flow, with_shop_steps
from tests.harness.waiting import until

MARKUP = "<b id=injected>'\"&x=%_#"
TOKENS = {name: f"token-of-the-{name}" for name in ("support", "viewer", "ada")}
TOKENS["admin"] = ADMIN_TOKEN
LABELS = 'labels = { order = "json:order", shop = "json:shop" }'
SAGA = """[{ python = "shop:tell" }, { name = "nap", sleep = "1ms" },
  { name = "notice", python = "shop:fail_while", args.name = "down" }]"""
TWO_STEPS = (
    '[{ name = "first", python = "scripted:step" }, { name = "next", python = "shop:mark" }]'
)
LOG_AND_HANG = '[{ python = "shop:members" }, { python = "shop:hang_while", args.name = "up" }]'
PROJECT = f"""
[users]
support = {{ token = "{TOKENS["support"]}", role = "viewer", payloads = false }}
viewer = {{ token = "{TOKENS["viewer"]}", role = "viewer" }}
ada = {{ token = "{TOKENS["ada"]}", role = "operator" }}
[topics.told]
[webhooks.inbox]
path = "inbox"
public = true
{LABELS}
[flows.alarmed]
steps = {DESCRIBE}
[flows.audit]
webhook = "orders"
steps = {DESCRIBE}
""" + "".join(
    [
        flow("orders", 'on_error = "park"', webhook=LABELS),
        flow("saga", 'on_error = "park"', 'on_failure = "alarmed"', 'result = "fine"', steps=SAGA),
        flow("stops"),
        flow("cut", steps=LOG_AND_HANG),
        flow("hangs", steps=TWO_STEPS),
        flow("keyed", 'retry = { for = "1d", delay = "1h" }', webhook='key = "json:key"'),
        flow("batched", 'batch = { size = 2, max_wait = "1h" }', steps='[{python="shop:members"}]'),
    ]
)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4


@pytest.fixture(scope="module")
def stack(module_project):
    stack = with_shop_steps(module_project(PROJECT)).up()
    # It takes a while until a step counts as hanging, so this one begins before all tests.
    stack.hanging = stack.send("hangs", {"do": "hang"})
    return stack


@pytest.fixture(scope="module")
def page(stack):
    faults = []
    with chromium() as browser:
        page = browser.new_page(base_url=stack.url)
        page.questions = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (page.questions.append(dialog.message), dialog.accept()))
        page.goto("/triggers")
        sign_in(page)
        expect(page.locator("h1")).to_have_text("Triggers")
        yield page
    assert faults == []


def ask(stack, path, who="admin", method="GET", **options):
    headers = {"Authorization": f"Bearer {TOKENS[who]}", "Accept": "text/html"}
    return stack.http.request(method, path, headers=headers, **options)


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def read(stack, path, who="admin"):
    reply = ask(stack, path, who)
    assert reply.status_code == 200, words(reply.text)
    return words(reply.text.partition("<main")[2] or reply.text)


def rows(markup):
    return re.findall(r'<tr>\s*<td><a [^>]*href="/(?:triggers|runs)/(\w+)"', markup)


def link(markup, label):
    found = re.search(rf'href="([^"]*)">{label}</a>', markup)
    return found and html.unescape(found[1])


def buttons(markup):
    return re.findall(r"<button[^>]*data-post[^>]*>([^<]*)", markup.split("<main")[1])


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def order(stack, number, **more):
    return stack.settled(stack.send("orders", {"order": number, **more}))


def in_orders(trigger):
    return next(run for run in trigger["runs"] if run["flow"] == "orders")


def test_one_clear_hit_of_the_search_leads_straight_to_it(stack):
    trigger = order(stack, 1042, note="for Frau Müller", shop=MARKUP)
    one, run = f"/triggers/{trigger['id']}", f"/runs/{trigger['runs'][0]['runId']}"
    order(stack, 1043, shop=MARKUP)
    for text, place in {
        trigger["id"]: one,
        trigger["id"][:16].upper(): one,
        run[6:22]: run,
        " 1042 ": one,
        "order:1042": one,
        "frau müller": one,
        "Audit": "/flows/audit",
        "inbox": "/webhooks/inbox",
        "told": "/topics/told",
        MARKUP: f"/triggers?{urlencode({'label': f'*:{MARKUP}'})}",
    }.items():
        assert ask(stack, "/search", params={"q": text}).headers.get("location") == place, text
    for place in (one, run):
        assert ask(stack, place[:-16]).headers["location"] == place
    listed = ask(stack, "/triggers", params={"label": f"*:{MARKUP}"}).text
    assert len(rows(listed)) == 2 and "<b id" not in listed
    assert len(rows(ask(stack, link(listed, '<span class="soft">shop</span>[^<]*')).text)) == 2


def test_a_search_without_one_clear_hit_says_what_it_has_found(stack):
    assert "flow orders webhook orders" in read(stack, "/search?q=orders")
    for text in ("nowhere", "%", "a:", ":", "\0", "<b id=injected> at all", "\udcff"):
        reply = ask(stack, f"/search?q={quote(f'{text}?', errors='surrogateescape')}")
        assert "No trigger has this text" in reply.text and "<b id" not in reply.text
    assert ask(stack, "/search", params={"q": "x" * 1001}).status_code == 400
    assert ask(stack, "/triggers/0123456789abcdef").status_code == 404


def test_thousands_of_triggers_are_paged_both_ways_and_found(stack):
    def send(number):
        return stack.send("inbox", {"order": f"n{number}", "shop": "many", "text": f"<{number}>"})

    with ThreadPoolExecutor(8) as pool:
        sent = list(pool.map(send, range(2100)))
    pages, address = [], "?webhook=inbox&status=queued&label=shop:many"
    for _ in range(4):
        pages.append(ask(stack, f"/triggers{address}").text)
        address = link(pages[-1], "Older")
    newest = [one["id"] for one in stack.get("triggers", webhook="inbox", limit=200)["items"]]
    assert [one for markup in pages for one in rows(markup)] == newest
    for later, earlier in ((-1, -2), (1, 0)):
        back = ask(stack, f"/triggers{link(pages[later], 'Newer')}").text
        assert (rows(back), link(back, "Newer")) == (
            rows(pages[earlier]),
            link(pages[earlier], "Newer"),
        )
    assert ask(stack, "/search?q=n7").headers["location"] == f"/triggers/{sent[7]}"
    assert ask(stack, "/search?q=<7>").headers["location"] == f"/triggers/{sent[7]}"
    assert rows(ask(stack, "/triggers?label=shop:many&status=error").text) == []
    assert rows(ask(stack, "/triggers?label=shop:many&until=2020-01-01").text) == []

    first = ask(stack, "/triggers?q=many").text
    assert "has looked back to" in first
    second = ask(stack, f"/triggers{link(first, 'Look further back')}").text
    assert rows(first) + rows(second) == rows(pages[0]) + rows(pages[1])
    # The first 8 characters change about once a minute, so many share them.
    choice = ask(stack, f"/triggers/{sent[1000][:8]}", follow_redirects=True)
    assert "Give more of the id" in choice.text


def test_the_list_has_the_chosen_flows_status_and_says_what_is_wrong_with_a_filter(stack):
    order(stack, "split", do="fail", text="no stock")
    good, bad = (
        read(stack, f"/triggers?label=order:split&flow={name}").partition("Received")[2]
        for name in ("audit", "orders")
    )
    assert "SUCCESS" in good and "no stock" not in good
    assert "ERROR parked" in bad and "no stock" in bad
    everything = rows(ask(stack, "/triggers?webhook=orders&flow=audit").text)
    succeeded = rows(ask(stack, "/triggers?webhook=orders&status=success").text)
    assert succeeded == everything[1:] != []
    assert rows(ask(stack, "/triggers?webhook=inbox&flow=audit").text) == []
    assert rows(ask(stack, "/runs?status=error&flow=orders").text)
    hour = ask(stack, "/triggers?label=order:split").text
    assert len(rows(ask(stack, f"/triggers{link(hour, 'hour')}").text)) == 1
    for address, why in {
        "/triggers?status=eror": 'did you mean "ERROR"',
        "/triggers?since=soon": '"soon" is not a time',
        "/triggers?label=1042": "must be a name and a value",
        "/triggers?cursor=x": "cursor: must be",
        "/runs?cursor=x": "cursor: must be",
        "/runs?status=x": "is not a status",
    }.items():
        reply = ask(stack, address)
        assert (reply.status_code, why in words(reply.text)) == (400, True), address


def test_all_that_match_are_counted_and_then_replayed_discarded_or_erased(stack, page):
    ids = [order(stack, n, shop="bulk", do="fail")["id"] for n in (1, 2, 3)]
    page.goto("/triggers?parked=true")
    page.get_by_label("Label", exact=True).fill("order:1")
    expect(page.get_by_role("button", name="Replay all", exact=True)).to_be_disabled()
    page.keyboard.press("Enter")
    page.wait_for_url("**/triggers?label=order%3A1&parked=true")
    press(page, "Replay all")
    expect(page.locator("#notice")).to_have_text("Replayed: 1")
    assert page.questions[-1] == "Replay 1 trigger?\nFilter: label order:1, parked true"
    stack.settled(stack.get(f"triggers/{ids[0]}")["replays"][0]["id"])
    page.goto("/triggers?label=shop:bulk&label=order:2")
    press(page, "Discard all")
    expect(page.locator("#notice")).to_have_text("Discarded: 1")
    parked = [in_orders(stack.get(f"triggers/{one}"))["parked"] for one in ids]
    assert parked == [False, False, True]
    page.goto("/triggers?q=bulk")
    press(page, "Erase all")
    expect(page.locator("#notice")).to_have_text("Erased: 4")
    assert page.questions[-1].startswith("Erase 4 triggers?\nFilter: q bulk\n")
    expect(page.locator("tbody tr")).to_have_count(0)
    page.goto(f"/triggers/{ids[2]}")
    expect(page.locator("#timeline")).to_contain_text("Erased by admin")
    expect(page.locator("#payload")).to_contain_text("The trigger has been erased")
    expect(page.locator("main button")).to_have_count(0)


def test_all_that_wait_for_a_retry_are_tried_now(stack, page):
    ids = [stack.send("keyed", {"key": key, "do": "flaky", "times": 1}) for key in (1, 2)]
    until(lambda: all(stack.get(f"triggers/{one}")["runs"][0]["retryAt"] for one in ids))
    page.goto("/triggers?flow=keyed")
    press(page, "Retry all")
    expect(page.locator("#notice")).to_have_text("Retried: 2")
    assert [stack.settled(one)["status"] for one in ids] == ["SUCCESS"] * 2
    story = read(stack, f"/triggers/{ids[0]}")
    assert re.search("Attempt 1 in keyed ERROR.*A retry was set.*Attempt 2 in keyed SUCC", story)
    assert "Retried by admin" in story


def test_the_timeline_tells_pauses_emits_alarms_and_replays_in_order(stack):
    (stack.folder / "down").touch()
    first = stack.send("saga", {})
    until(lambda: "Raised an alarm for alarmed" in read(stack, f"/triggers/{first}"))
    (stack.folder / "down").unlink()
    replayed = ask(stack, "/api/triggers/replay", "ada", "POST", json={"ids": [first]})
    (replay,) = replayed.json()["items"][0]["triggerIds"]
    stack.settled(replay)
    (event,) = until(lambda: stack.get(f"triggers/{first}")["emitted"])
    story = read(stack, f"/triggers/{first}")
    told = [
        "Received",
        "Attempt 1 in saga PAUSED",
        "Paused in nap",
        "The pause ended",
        "Attempt 1 in saga, resumed ERROR",
        "notice failed",
        "down is down",
        "It was parked",
        "Raised an alarm",
        f"Replayed as {replay[:16]} SUCCESS",
        "Replayed by ada",
    ]
    assert re.search(".*".join(told), story), story
    assert f"Emitted {event['id'][:16]} SUCCESS to told" in story
    assert f"by {first[:16]} ERROR" in read(stack, f"/triggers/{event['id']}")
    story = read(stack, f"/triggers/{replay}")
    assert f"Replay of {first[:16]} ERROR by ada" in story and 'Result "fine"' in story


def test_a_member_of_a_batch_shows_the_batchs_steps_and_opens_its_cycle(stack):
    first, second = (stack.send("batched", {}) for _ in range(2))
    stack.settled(second)
    markup = ask(stack, f"/triggers/{second}").text
    assert re.search(rf"shop:members \d.* 2 at once .* begins with {first[:16]}", words(markup))
    run = ask(stack, link(markup, "Its run and its batch")).text
    assert f'chosen" id="cycle-{first}" open' in run and "a batch of 2" in run


def test_the_run_opens_at_the_triggers_own_cycle(stack, page):
    stack.post("flows/stops/deactivate")
    ids = [stack.send("stops", {"do": "print", "text": f"number {n}"}) for n in range(30)]
    ask(stack, "/api/flows/stops/activate", "ada", "POST")
    stack.settled(ids[-1])
    page.goto(f"/triggers/{ids[25]}")
    expect(page.locator("#timeline")).to_contain_text("Activated stops by ada")
    page.get_by_role("link", name="Its run").click()
    expect(page.get_by_text("number 25")).to_be_in_viewport()
    expect(page.locator(".cycle[open]")).to_have_count(1)


def test_activate_is_offered_after_the_trigger_that_stopped_a_flow_is_discarded(stack, page):
    failed = stack.settled(stack.send("stops", {"do": "fail"}))["id"]
    page.goto(f"/triggers/{failed}")
    press(page, "Discard")
    expect(page.locator("#timeline")).to_contain_text("Discarded by admin")
    expect(page.locator("#timeline")).to_contain_text("Skipped in stops")
    press(page, "Activate stops")
    until(lambda: stack.get("flows/stops")["active"])


def test_a_long_log_has_a_mark_and_a_download(stack):
    trigger = order(stack, "loud", do="print", text="a line", times=5000)
    for path in (f"/triggers/{trigger['id']}", f"/runs/{in_orders(trigger)['runId']}"):
        shown = read(stack, path)
        left_out = re.search(r"Lines left out here: ([\d,]+)", shown)[1].replace(",", "")
        assert shown.count("a line") == 5000 - int(left_out) < 1000
    log = ask(stack, f"/triggers/{trigger['id']}/log")
    assert log.text.count("[orders step 1] a line\n") == 5000
    assert log.headers["content-disposition"].startswith("attachment")


XML = '<?xml version="1.0" encoding="ISO-8859-1"?><name>Müller</name>'
LARGE = json.dumps({"lines": [{"name": "Müller", "n": n} for n in range(50_000)]})


@pytest.mark.parametrize(
    ("content_type", "body", "shown"),
    [
        ("image/png", PNG, "Binary: a PNG image. It begins with 89 50 4e 47"),
        ("text/plain", bytes(range(256)), "Binary: data of an unknown kind"),
        ("text/xml", XML.encode("latin-1"), "<name>Müller</name>"),
        ("text/plain", "Müller".encode("latin-1"), "shown as Windows-1252 .* Müller"),
        ("text/plain", "Frau Müller".encode("utf-16"), "UTF-16 .* Frau Müller"),
        ("application/json", '{"name":"Müller"}'.encode("utf-16-be"), '"name": "Müller"'),
        ("application/json", b'{"price":19.90,"none":[]}', r'{ "price": 19.90, "none": \[\] }'),
        ("application/json", LARGE.encode(), '"name": "Müller", "n": 1 .* Cut here'),
        ("application/x-www-form-urlencoded", b"name=M%C3%BCller&b=1+2", "name Müller b 1 2"),
        ("multipart/form-data; boundary=x", b"not one", "is broken.* not one"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_payload_is_readable_or_named_as_binary(stack, content_type, body, shown):
    trigger_id = stack.send("inbox", content=body, headers={"Content-Type": content_type})
    assert re.search(shown, read(stack, f"/triggers/{trigger_id}/request"))


def test_the_parts_of_a_large_form_are_listed_and_downloaded_under_their_names(stack):
    large, name = PNG * 5000, "Größe; <b id=injected>.png"
    files = {"scan": (name, large), "page": ("a.html", b"<script>1</script>", "text/html")}
    trigger_id = stack.send("inbox", data={"note": "x" * 5000 + "end"}, files=files)
    markup = ask(stack, f"/triggers/{trigger_id}/request").text
    assert re.search(f"note .* Cut here.* scan {name} .* a PNG image.* a.html", words(markup))
    assert "<script" not in markup and "<b id" not in markup
    note, scan, page, none = (ask(stack, f"/triggers/{trigger_id}/parts/{n}") for n in (1, 2, 3, 4))
    assert (note.text[-3:], scan.content == large, none.status_code) == ("end", True, 404)
    assert scan.headers["content-disposition"].endswith(f"UTF-8''{quote(name)}")
    assert page.headers["content-type"] == "application/octet-stream"
    assert page.headers["content-disposition"].startswith('attachment; filename="a.html"')


def test_each_role_sees_and_is_offered_only_what_it_may(stack):
    trigger = order(stack, "secret-label", do="fail", text="secret-error")
    run = in_orders(trigger)["runId"]
    paths = [f"/triggers/{trigger['id']}", f"/runs/{run}", "/triggers?flow=orders&parked=true"]
    paths += ["/runs", f"/search?q={trigger['id'][:8]}", f"/triggers/{stack.hanging}"]
    paths.append(f"/runs/{stack.running(stack.hanging)}")
    for who in TOKENS:
        pages = [ask(stack, path, who, follow_redirects=True) for path in paths]
        assert {reply.status_code for reply in pages} == {200}
        everything = "".join(reply.text for reply in pages)
        for private in ("secret-label", "secret-error", "/request", "/log"):
            assert (private in everything) == (who != "support"), (who, private)
        offered = {label.split()[0] for reply in pages for label in buttons(reply.text)}
        operator = {"Replay", "Discard", "Cancel"}
        assert offered == {"ada": operator, "admin": {*operator, "Erase"}}.get(who, set())
    assert "scripted:step failed" in read(stack, paths[0], "support")
    assert "were not searched" in read(stack, "/search?q=secret-label", "support")
    assert ask(stack, "/triggers?label=order:secret-label", "support").status_code == 403


def test_a_step_that_hangs_is_marked_and_is_not_green_once_cancelled(stack, page):
    page.goto(f"/triggers/{stack.hanging}")
    step = page.locator(".steps > li").first
    expect(step).to_contain_text(re.compile(r"first\s+may hang\s+no output for \d"))
    press(page, "Cancel")
    expect(step).to_contain_text("cancelled")
    expect(page.locator("#timeline")).to_contain_text("Cancelled by admin")
    expect(page.locator(".steps .done")).to_have_count(0)


def test_the_output_of_an_attempt_that_a_crash_cut_off_is_shown(stack):
    (stack.folder / "up").touch()
    path = f"/triggers/{(trigger_id := stack.send('cut', {}))}"
    until(lambda: "1 at once" in read(stack, path))
    run_id = stack.running(trigger_id)
    os.kill(stack.pid("serve runner"), signal.SIGKILL)
    until(lambda: "was cut off" in read(stack, path))
    (stack.folder / "up").unlink()
    stack.settled(trigger_id)
    assert re.search("was cut off .* 1 at once .* in cut SUCCESS .* 1 at once", read(stack, path))
    assert "1 at once" in read(stack, f"/runs/{run_id}")
