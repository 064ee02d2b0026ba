import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.playground import HeldEngine, Playground
from tests.support.scripted import scripted_server

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "Install Chromium, or give its path in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-quic", "--disable-gpu"]
        )


@pytest.fixture
def new_tab(browser):
    """It also fails a test on a script error, a blocked resource or a request to elsewhere."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(60_000)
    problems = []

    def opened(server, before=lambda page: None):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda m: "Content Security" in m.text and problems.append(m.text))
        page.on("request", lambda sent: server.url in sent.url or problems.append(sent.url))
        page.on("dialog", lambda dialog: dialog.accept())
        before(page)
        page.goto(server.url)
        expect(page.locator("body")).not_to_have_attribute("inert", "")
        return Playground(page)

    yield opened
    context.close()
    assert problems == []


@pytest.fixture(scope="session")
def shared_scripted():
    with scripted_server(HeldEngine(window=1024)) as running:
        yield running


@pytest.fixture
def scripted(shared_scripted):
    yield shared_scripted
    engine = shared_scripted.engine
    engine.allowed, engine.script, engine.dead, engine.stalled_for = (
        HeldEngine.allowed,
        None,
        False,
        0,
    )


@pytest.fixture
def tab(new_tab, scripted):
    """On the scripted engine, which cannot heal."""
    playground = new_tab(scripted)
    playground.ready()
    playground.set(max_tokens=4, token_healing=False)
    return playground
