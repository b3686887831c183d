"""Chromium, signed in to the console."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.harness.stack import ADMIN_TOKEN

expect.set_options(timeout=20_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "chromium is not on the PATH; scripts/test installs it"
        yield playwright.chromium.launch(executable_path=path)


def sign_in(page, token=ADMIN_TOKEN):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


@contextlib.contextmanager
def visit(browser, stack):
    """A page that must meet no script error, policy violation, alert or other host."""
    faults = []
    with browser.new_context(base_url=stack.url) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(stack.url) or faults.append(sent.url))
        page.questions, page.meanwhile = [], lambda: None

        def answer(dialog):
            (page.questions if dialog.type == "confirm" else faults).append(dialog.message)
            page.meanwhile()
            dialog.accept()

        page.on("dialog", answer)
        yield page
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def slow_down(page, milliseconds=150):
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    unlimited = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
    network.send("Network.emulateNetworkConditions", unlimited | {"latency": milliseconds})
