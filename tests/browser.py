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
def open_page(home):
    """A page that must log no error, open no dialog and ask for nothing outside `home`."""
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
    assert problems == []
