"""Playwright on the system's Chromium, offline."""

import shutil
from pathlib import Path

import pytest
from processes import forked

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
needs_a_browser = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")


def browse(path, check, width=1200, height=5000, **options):
    """Calls `check(page)`, in a process of its own, since the browser's driver starts threads and the tests fork.

    A script error, a dialog or a request fails it too.
    """

    def look():
        from playwright.sync_api import sync_playwright

        with sync_playwright() as driver:
            chromium = driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
            page, trouble = chromium.new_page(viewport={"width": width, "height": height}, **options), []
            for event in ("pageerror", "dialog", "request"):
                page.on(event, lambda each: trouble.append(getattr(each, "url", str(each))))
            page.goto(address := Path(path).absolute().as_uri())
            page.locator(".chart").first.scroll_into_view_if_needed()
            page.wait_for_selector(".js-plotly-plot .scatterlayer .trace", state="attached")
            check(page)
            assert [each for each in trouble if each != address and not each.startswith("data:")] == []

    outcome = forked(look)
    assert outcome.code == 0, outcome.err


def text_of(page):
    """As it is shown, with one space for any gap."""
    return " ".join(page.locator("main").inner_text().split())
