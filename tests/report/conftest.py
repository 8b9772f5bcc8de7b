import shutil

import pytest
from playwright.sync_api import sync_playwright

from pages import PHONE

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    # With the older spelling, ~NOTFOUND, names still reach the resolver, which probes a public IPv6 address.
    "--host-resolver-rules=MAP * ^NOTFOUND",
]


@pytest.fixture(scope="module")
def tab():
    """In a real Chromium. With all that it should never do: a request, a dialog or a console message."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page, events = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
        page.on("request", lambda request: request.url.startswith("file:") or events.append(request))
        page.on("console", lambda message: "ERR_FILE_NOT_FOUND" in message.text or events.append(message))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda happened: events.append(happened))
        yield page, events


@pytest.fixture
def visit(tab):
    page, events = tab
    events.clear()

    def open_report(folder, size=PHONE, media="screen", scheme="light"):
        page.set_viewport_size({"width": size[0], "height": size[1]})
        page.emulate_media(media=media, color_scheme=scheme)
        page.goto((folder / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways"
        return page

    yield open_report
    assert events == []
