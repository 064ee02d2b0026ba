"""The pages behind HAProxy, under a path prefix."""

import math
import shutil
import socket
import subprocess
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.browser.playground import KEY, HeldEngine
from tests.support.scripted import scripted_server

CONFIG = """
defaults
    mode http
    timeout connect 10s
    timeout client 60s
    timeout server 60s

listen front
    bind fd@{listener}
    http-request redirect location /llm/ if {{ path /llm }}
    http-request deny unless {{ path_beg /llm/ }}
    http-request replace-path ^/llm(/.*) \\1
    server completiond {address}
"""


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    program = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
    assert program, "Install HAProxy."
    config = tmp_path_factory.mktemp("proxy") / "haproxy.cfg"
    with (
        scripted_server(HeldEngine(), key=KEY) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        address = server.url.removeprefix("http://")
        config.write_text(CONFIG.format(listener=listener.fileno(), address=address))
        command = [program, "-db", "-n", "100", "-f", config]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as proxy:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/llm"
            yield SimpleNamespace(url=url, engine=server.engine)
            proxy.terminate()


def test_the_playground_streams_scores_and_copies_code(new_tab, proxied):
    tab = new_tab(proxied)
    proxied.engine.allowed = 2
    tab.start("Once", key=KEY, max_tokens=4, token_healing=False)
    expect(tab.tokens).to_have_count(2)
    proxied.engine.allowed = math.inf
    expect(tab.endings).to_have_text("Reached Max tokens")
    assert f"{proxied.url}/v1/completions" in tab.copied(tab.samples, "curl")
    tab.mode("Score")
    tab.run()
    tab.point(1)
    expect(tab.alternatives.first).to_be_visible()
    expect(tab.error).to_be_hidden()


def test_the_api_docs_open_with_a_slash_and_send_the_key(new_tab, proxied):
    tab = new_tab(proxied)
    tab.page.goto(f"{proxied.url}/docs/")
    tab.button("Authorize").click()
    tab.page.locator(".modal-ux input").fill(KEY)
    tab.button("Apply credentials").click()
    tab.button("Close").click()
    tab.page.locator('[data-path="/metrics"]').click()
    tab.button("Try it out").click()
    tab.button("Execute").click()
    expect(tab.page.locator(".live-responses-table")).to_contain_text("completiond_requests")
