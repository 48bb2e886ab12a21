"""The admin in Chromium."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from django.conf import settings
from django.db import connection
from playwright.sync_api import expect, sync_playwright

from tests.support.pages import ROOT
from tests.support.programs import require

PATIENCE_MS = 60_000
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # Emulating one is costly.
PHONE = {"width": 375, "height": 700}


def chromium():
    """Its headless shell shows the same pages for less CPU."""
    return shutil.which("chromium-headless-shell") or require("chromium")


def visit(url, session_key, use):
    """Call a function with a page. It gets a thread, since Playwright runs an event loop."""

    def browse():
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium(), args=NO_GPU)
            page = browser.new_context(base_url=url + ROOT).new_page()
            page.context.add_cookies(
                [{"name": settings.SESSION_COOKIE_NAME, "value": session_key, "url": url}]
            )
            page.set_default_timeout(PATIENCE_MS)
            expect.set_options(timeout=PATIENCE_MS)
            errors = []
            page.on("pageerror", lambda error: errors.append(error))
            use(page)
            assert not errors

    meanwhile(browse)


def meanwhile(function):
    """Call a function on a thread of its own, where it may use the database although a page is open."""

    def call():
        try:
            return function()
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def press(page, label):
    page.get_by_role("button", name=label, exact=True).first.click()
