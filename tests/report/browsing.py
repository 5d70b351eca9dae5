"""A real browser, offline, for the tests of pages."""

import shutil

import pytest

WIDTHS = [390, 1280]
# What sticks out of the window, and is not inside something that scrolls to show it.
CLIPPED = """[...document.querySelectorAll("body *")].filter((one) =>
    one.getBoundingClientRect().right > innerWidth + 1 &&
    !one.parentNode.closest(".scrolls, pre, svg")
).map((one) => one.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since opening a tab costs more than most of them do."""
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on the path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        page, trouble = browser.new_page(offline=True, has_touch=True), []
        page.set_default_timeout(90_000)
        for event in ("dialog", "pageerror", "requestfailed"):
            page.on(event, lambda what: trouble.append(what))
        yield page, trouble
        browser.close()


@pytest.fixture
def page(tab, request):
    """As wide as a phone, unless the test says. Markup that became an element fails the test."""
    page, trouble = tab
    page.goto("about:blank")
    page.set_viewport_size({"width": getattr(request, "param", WIDTHS[0]), "height": 800})
    trouble.clear()
    yield page
    clipped, injected = page.evaluate(CLIPPED), page.locator("body img, body i").count()
    assert not (trouble or clipped or injected)


at_both_widths = pytest.mark.parametrize("page", WIDTHS, indirect=True)


def tab_to(page, selector):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("one => document.activeElement.matches(one)", selector):
            return
    raise AssertionError(f"The keyboard does not reach {selector}.")


def is_in_view(page, selector):
    return 0 <= round(page.locator(selector).bounding_box()["y"]) < page.viewport_size["height"]
