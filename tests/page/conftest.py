import pytest

from tests.page import browsing


@pytest.fixture(scope="package")
def browser():
    """Playwright occupies the thread's event loop, so no test in this package can run its own."""
    if reason := browsing.what_is_missing():
        pytest.skip(reason)
    with browsing.chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    """A test fails if its tab logs an error, or asks for anything outside the page's address."""
    tab = browsing.Tab(browser)
    yield tab
    tab.close()
    assert not tab.faults()
    assert not [url for url in tab.asked if not url.startswith(tab.base)]
