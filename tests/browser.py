"""A real browser, for the tests of pages. `.ci/browser` installs it."""

import shutil
from contextlib import contextmanager

import pytest

# Names that a page, a template or a typesetter might take for something else.
NAMES = ["</script><b>x", '<img src=x onerror="alert(1)">', "$$x$$", "@{x} {{7*7}} &amp;"]
SITE = "$$s$$ &lt; {{x}} 'y'"  # a site's name must also be a file's
_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@contextmanager
def open_page(home, allowed=None):
    """A page that must log no error, open no dialog and ask for nothing outside `home`.

    allowed: a part of the errors that are expected.
    """
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    problems = []

    def admit(route):
        if route.request.url.startswith(home):
            route.continue_()
        else:
            problems.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS.split())
        page = browser.new_page(viewport={"width": 1100, "height": 900})
        page.set_default_timeout(120_000)
        page.route("**/*", admit)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
    assert [text for text in problems if not (allowed and allowed in text)] == []


# Each piece of text that is shown must lie within the window and within its cell or figure.
_UNREADABLE = """() => {
    const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    for (let node; (node = walker.nextNode()); ) {
        const parent = node.parentElement, range = document.createRange();
        if (!node.data.trim() || !parent.checkVisibility() || parent.closest("title")) continue;
        range.selectNodeContents(node);
        const box = range.getBoundingClientRect();
        if (!box.width) continue;
        const room = parent.closest("svg, td, th, body").getBoundingClientRect();
        const size = parseFloat(getComputedStyle(parent).fontSize);
        const left = Math.max(room.left, 0), right = Math.min(room.right, innerWidth);
        if (box.left < left - 1 || box.right > right + 1) found.push(`cut off: ${node.data}`);
        if (size * (parent.getScreenCTM?.().a ?? 1) < 7) found.push(`too small: ${node.data}`);
    }
    return found.slice(0, 5);
}"""


def assert_readable(page):
    """On a desktop, on a phone, and printed within the margins of A4."""
    for width, media in (1100, "screen"), (390, "screen"), (680, "print"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert not (found := page.evaluate(_UNREADABLE)), (width, media, found)
    page.emulate_media(media="screen")
