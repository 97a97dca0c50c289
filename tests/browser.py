"""A real browser for tests of pages. Import the `page` fixture into a conftest.py to use it."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


@pytest.fixture
def page():
    """A Playwright page in the Chromium on PATH. The test fails if a script throws or another host is asked."""
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    problems = []

    def refuse(route):
        problems.append(f"an outside resource: {route.request.url}")
        route.abort()

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        opened = browser.new_page()
        opened.on("pageerror", lambda error: problems.append(str(error)))
        opened.route(lambda url: not url.startswith(("http://127.0.0.1:", "file:")), refuse)
        yield opened
    assert not problems
