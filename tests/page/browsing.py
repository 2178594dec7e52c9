"""Chromium, and a tab that notices whatever goes wrong in it."""

import contextlib
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from runrig._internal.master.page.static import BUNDLE
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE

AXE = Path(__file__).parents[2] / "web/node_modules/axe-core/axe.min.js"
# It must ask nothing of any other machine.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}, EXCLUDE localhost",
]

expect.set_options(timeout=DEADLINE * 1000)


def what_is_missing():
    if not shutil.which("chromium"):
        return "needs chromium"
    if not (AXE.exists() and (BUNDLE / "app.js").exists()):
        return "needs the page's bundle and axe: run `make page`, with Node.js"
    return None


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


class Tab:
    """Keyword arguments are those of a Playwright context. Other attributes are the page's."""

    def __init__(self, browser, **options):
        self.page = browser.new_page(**options)
        self.page.set_default_timeout(DEADLINE * 1000)
        self.base, self.errors, self.asked, self._tolerated = None, [], [], []
        self.page.on("console", lambda m: m.type == "error" and self.errors.append(m.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("request", lambda request: self.asked.append(request.url))

    def __getattr__(self, name):
        return getattr(self.page, name)

    def tolerate(self, *texts):
        """Errors with these texts are no fault, even those that come as the tab closes."""
        self._tolerated += texts

    def faults(self):
        return [e for e in self.errors if not any(text in e for text in self._tolerated)]

    def open(self, port, view="", prefix=""):
        self.base = f"http://{HOST}:{port}{prefix}/"
        self.go(view)

    def go(self, view):
        self.page.goto(f"{self.base}#/{view}")

    def follow(self, name, exact=False):
        self.page.get_by_role("link", name=name, exact=exact).first.click()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def card(self, title):
        return self.page.get_by_role("region", name=title)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def shows(self, text, within="main"):
        expect(self.page.locator(within)).to_contain_text(text)

    def check_looks(self):
        """Light and wide, then dark and narrow: nothing sticks out, and axe finds nothing."""
        expect(self.page.locator(".loading")).to_have_count(0)
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE.read_text())
        for scheme, width in (("dark", 360), ("light", 1280)):
            self.page.emulate_media(color_scheme=scheme)
            self.page.set_viewport_size({"width": width, "height": 720})
            found = self.page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
            assert not [(fault["id"], fault["nodes"][0]["html"]) for fault in found]
            assert self.page.evaluate("document.documentElement.scrollWidth") <= width
