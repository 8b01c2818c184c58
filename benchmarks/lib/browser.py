"""Headless Chromium, for the benchmark and the tests of `cleanrft report --html`."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

HOW_TO_GET = "this needs `chromium` or `google-chrome` on the PATH: on Debian, `apt-get install chromium`"
# The browser makes no request of its own, and can look up no name.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium() -> str | None:
    return shutil.which("chromium") or shutil.which("google-chrome")


@contextlib.contextmanager
def headless() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=find_chromium(), args=OFFLINE) as browser:
        yield browser
