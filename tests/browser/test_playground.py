"""The playground in real Chromium, on a real model."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from statistics import mean

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import run_server

KEY = "test-key"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    with run_server("embedded", key=KEY, max_model_len=2048) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "Install Chromium, or give its path in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-quic", "--disable-gpu"]
        )


@pytest.fixture
def page(browser, server):
    """It also fails a test on a script error, a blocked resource or a request to elsewhere."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(server.url) or problems.append(sent.url))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("needs a valid API key")
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").blur()
    expect(page.locator("#model")).to_contain_text("SmolLM2-135M")
    yield page
    context.close()
    assert problems == []


def run(page, prompt, button="Continue", **fields):
    page.locator("#prompt").fill(prompt)
    for name, value in ({"max_tokens": 8} | fields).items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name=button, exact=True).click()
    finished(page)


def also_send(page, **fields):
    def amend(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/v1/completions", amend)


def finished(page):
    expect(page.locator("#stop")).to_be_disabled()


def tokens(page, sample=0):
    return page.locator(".sample").nth(sample).locator(".token")


def test_samples_show_their_tokens_tints_seeds_and_endings(page, server):
    run(page, "Once upon a time", n=2, seed=5, top_p=0.9)
    right = server.complete(
        "Once upon a time", n=2, seed=5, top_p=0.9, temperature=0.8, max_tokens=8, logprobs=0
    )
    for number, choice in enumerate(right["choices"]):
        assert tokens(page, number).all_text_contents() == choice["logprobs"]["tokens"]
        bands = [
            sum(math.exp(value) < floor for floor in (0.5, 0.2, 0.05, 0.01))
            for value in choice["logprobs"]["token_logprobs"]
        ]
        expect(tokens(page, number)).to_have_class([f"token tint-{band}" for band in bands])
        footer = page.locator(".sample footer").nth(number)
        expect(footer).to_contain_text(f"Reached the token limitseed {choice['seed']}")
    expect(page.locator("#legend li")).to_have_count(5)


def test_replay(page):
    run(page, "Once upon a time", n=2)
    page.get_by_role("button", name="Replay").nth(1).click()
    expect(page.locator(".sample").nth(2)).to_contain_text("the same text again")
    assert tokens(page, 2).all_text_contents() == tokens(page, 1).all_text_contents()


def test_stop_strings_and_the_stop_button(page, server):
    run(page, "1, 2, 3, 4,", temperature=0, stop="never\\n\n, 7")
    expect(page.locator(".text")).to_have_text("1, 2, 3, 4, 5, 6")
    expect(page.locator(".ending")).to_have_text('Stopped at ", 7"')
    page.locator("[name=stop]").fill("")
    page.get_by_label("Max tokens").fill("2000")
    page.get_by_role("button", name="Continue").click()
    expect(page.locator(".text")).to_contain_text("8, 9")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".ending")).to_have_text("Stopped by you")
    server.wait_until_idle()


def test_picking_an_alternative_continues_from_there(page, server):
    run(page, "The capital of France is", temperature=0, max_tokens=4)
    first = tokens(page).first.text_content()
    tokens(page).nth(1).hover()
    options = page.get_by_role("dialog").get_by_role("button")
    expect(options).to_have_count(5)
    picked = options.nth(2).locator("code").text_content().replace("·", " ")
    options.nth(2).click()
    expect(tokens(page, 1)).to_have_count(6)
    start = f"The capital of France is{first}{picked}"
    expect(page.locator(".text").nth(1)).to_have_text(
        start + server.choice(start, temperature=0, max_tokens=4)["text"]
    )
    expect(page.locator(".picked")).to_have_text(picked)


def test_the_keyboard_alone(page):
    page.get_by_label("Max tokens").fill("3")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".ending")).to_contain_text("Reached")
    page.get_by_role("button", name="Copy as Python").focus()
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(tokens(page).nth(1)).to_be_focused()
    expect(page.get_by_role("dialog")).to_be_visible()
    for key in ("Enter", "Escape"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_be_hidden()
    for key in ("Enter", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".picked")).to_be_focused()


def test_scoring_shows_whole_characters_and_the_perplexity(page, server):
    text = "Tea 🍵 in 東京."
    page.get_by_role("radio", name="Score").check()
    run(page, text, "Score")
    assert tokens(page).all_text_contents() == ["Te", "a", " 🍵", " in", " 東", "京", "."]
    _, *right = server.choice(text, echo=True, max_tokens=0, logprobs=0)["logprobs"][
        "token_logprobs"
    ]
    shown = re.search(r"Perplexity ([\d.]+)", page.locator(".facts").text_content())[1]
    assert float(shown) == pytest.approx(math.exp(-mean(right)), abs=0.05)
    tokens(page).nth(2).hover()
    expect(page.get_by_role("dialog")).to_contain_text("Part 3 of 3")
    page.get_by_role("dialog").get_by_role("button", name="\\x94").last.click()
    expect(page.locator(".text").nth(1)).to_contain_text("Tea 🍔")


def test_generated_characters_show_whole(page):
    run(page, "東京は日本の首", temperature=0, max_tokens=2)
    assert tokens(page).all_text_contents() == ["都"]


def test_markup_stays_text(page, server):
    markup = '<img src=x onerror="alert(1)"><b>'
    also_send(page, guided_choice=[markup])
    run(page, markup, max_tokens=40)
    expect(page.locator(".text")).to_have_text(markup * 2)
    expect(page.locator("#samples img, #samples b")).to_have_count(0)
    assert "default-src 'none'" in server.http.get("/").headers["Content-Security-Policy"]


def test_errors_and_warnings_in_plain_words(page):
    run(page, "Hi", temperature=3)
    expect(page.get_by_role("alert")).to_have_text(
        "temperature should be less than or equal to 2; got 3."
    )
    expect(page.get_by_label("Temperature")).to_have_attribute("aria-invalid", "true")
    run(page, "Hi", temperature=1, seed="abc")
    expect(page.get_by_role("alert")).to_contain_text("Seed should be a whole number")
    also_send(page, top_q=1)
    run(page, "Hi", seed="")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#warnings")).to_contain_text('Unknown field "top_q" was ignored')


@pytest.mark.parametrize(
    ("language", "runner"), [("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])]
)
def test_copied_code_runs_and_gives_the_same_text(page, language, runner):
    run(page, 'It\'s "$HOME" \\ 🍵\nOnce', seed=3, top_k=20)
    page.get_by_role("button", name=f"Copy as {language}").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code
    output = subprocess.check_output(
        [*runner, code], env=os.environ | {"COMPLETIOND_API_KEY": KEY}, text=True
    )
    text = json.loads(output)["choices"][0]["text"] if language == "curl" else output[:-1]
    assert text == "".join(tokens(page).all_text_contents())


def test_dark_and_narrow(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.set_viewport_size({"width": 340, "height": 700})
    run(page, "x" * 200)
    tokens(page).last.click()
    expect(page.get_by_role("dialog")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
