"""Fixtures that write the page of `cleanrft report --html`, and open it in headless Chromium."""

import os

import pytest

from benchmarks.lib.browser import HOW_TO_GET, find_chromium, headless
from cleanrft import report


@pytest.fixture
def browser():
    """For one test only: while it is open, its event loop keeps a recipe from running in this process."""
    if not find_chromium():
        if os.environ.get("CI"):
            pytest.fail(f"CI must test the page, but {HOW_TO_GET}")
        pytest.skip(HOW_TO_GET)
    with headless() as browser:
        yield browser


@pytest.fixture
def view(browser, tmp_path):
    """Open the page of some runs. No page may raise an error, or request anything but itself."""
    path, context = tmp_path / "page.html", browser.new_context()
    requests, errors = [], []
    context.on("request", lambda request: requests.append(request.url))
    context.on("weberror", lambda error: errors.append(error.error.stack))
    context.on("console", lambda message: errors.append(message.text))  # such as of a blocked request

    def open_page(*words):
        report.main([*map(str, words), "--html", str(path)])
        page = context.new_page()
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert errors == [] and set(requests) == {path.as_uri()}


def texts(page, selector):
    """Of the elements that a reader can see."""
    return page.locator(selector).filter(visible=True).all_text_contents()
