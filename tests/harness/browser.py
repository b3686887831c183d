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
    page.get_by_label("Admin token").fill(token)
    page.keyboard.press("Enter")
