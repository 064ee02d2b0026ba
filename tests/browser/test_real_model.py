"""What the page shows, against what the API gives on a real model."""

import json
import math
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.playground import KEY
from tests.support.servers import run_server


@pytest.fixture(scope="module")
def server(engine):
    with run_server(engine, key=KEY, max_model_len=2048) as running:
        yield running


@pytest.fixture
def tab(new_tab, server):
    playground = new_tab(server)
    playground.set(key=KEY, max_tokens=6)
    playground.ready()
    return playground


def output_of(code, language):
    assert KEY not in code
    runner = ["sh", "-c"] if language == "curl" else [sys.executable, "-c"]
    env = os.environ | {"COMPLETIOND_API_KEY": KEY}
    return subprocess.check_output([*runner, code], env=env, text=True)


def test_samples_show_their_tokens_tints_and_seeds(tab, server):
    fields = {"n": 2, "seed": 5, "top_p": 0.9, "temperature": 0.8, "max_tokens": 6}
    tab.run("Once upon a time", **fields)
    right = server.complete("Once upon a time", logprobs=0, token_healing=True, **fields)
    for sample, choice in zip(tab.samples.all(), right["choices"], strict=True):
        tokens = sample.locator(".token")
        assert tokens.all_text_contents() == choice["logprobs"]["tokens"]
        bands = [
            sum(math.exp(value) < floor for floor in (0.5, 0.2, 0.05, 0.01))
            for value in choice["logprobs"]["token_logprobs"]
        ]
        expect(tokens).to_contain_class([f"tint-{band}" for band in bands])
        expect(sample.locator(".seed")).to_have_text(f"seed {choice['seed']}")


def test_healing_is_on_and_a_branch_keeps_the_healed_token(tab, server):
    start = "It was a beauti"
    assert tab.run(start, temperature=0).startswith("It was a beautiful ")
    expect(tab.tokens.first).to_have_text("ful")
    tab.point(1)
    picked = "It was a beautiful" + tab.alternatives.nth(2).locator("code").inner_text()
    picked = picked.replace("·", " ")
    assert tab.pick(1, 2) == picked + server.choice(picked, temperature=0, max_tokens=6)["text"]
    assert tab.sent[-1]["prompt"] == server.post("/tokenize", prompt=picked).json()["tokens"]
    unhealed = server.choice(start, temperature=0, max_tokens=6)["text"]
    assert tab.run(start, token_healing=False) == start + unhealed


def test_banned_strings_do_not_appear(tab):
    assert "Paris" in tab.run("The Eiffel Tower is in the city of", temperature=0)
    tab.unfold()
    tab.set(banned_strings="paris")
    tab.button("Retry").click()
    assert "Paris" not in tab.finish()
    expect(tab.tokens).to_have_count(6)


@pytest.mark.parametrize("language", ["curl", "Python"])
def test_copied_code_gives_that_very_sample_or_branch(tab, language):
    def written_by(sample):
        output = output_of(tab.copied(sample, language), language)
        return json.loads(output)["choices"][0]["text"] if language == "curl" else output[:-1]

    tab.run('It\'s "$HOME" \\ 🍵\nOnce up', n=3, min_p=0.02, seed=3)
    tab.samples.nth(2).get_by_role("button", name="Replay").click()
    expect(tab.endings.nth(3)).to_contain_text("Replay: the same text")
    tab.set(n=1, temperature=1.2, seed=4)
    assert written_by(tab.samples.nth(3)) == tab.samples.nth(2).locator(".text").text_content()
    tab.pick(2, 1)
    _, *after_the_pick = tab.samples.locator(".token").all_text_contents()
    assert written_by(tab.samples) == "".join(after_the_pick)


def test_score_shows_whole_characters_and_branches_inside_one(tab, server):
    text = "Tea 🍵 in 東京."
    tab.mode("Score")
    tab.run(text)
    assert tab.tokens.all_text_contents() == ["Te", "a", " 🍵", " in", " 東", "京", "."]
    (row,) = server.post("/v1/loglikelihood", continuations=text).json()["data"]
    shown = tab.page.locator("#score-result dd").first.inner_text()
    assert float(shown) == pytest.approx(row["perplexity"], rel=1e-3)
    tab.point(2)
    expect(tab.alternatives.and_(tab.page.locator("[aria-current]"))).to_have_count(3)
    expect(tab.page.get_by_text("Part 3 of 3")).to_be_visible()
    other = tab.alternatives.nth(-2).locator("code").inner_text()
    tab.alternatives.nth(-2).click()
    character = (b"\xf0\x9f\x8d" + bytes.fromhex(other.removeprefix("\\x"))).decode()
    assert tab.finish().startswith(f"Tea {character}")
    expect(tab.tokens.first).to_have_text(f" {character}")
    expect(tab.page.get_by_role("radio", name="Write")).to_be_checked()


def test_score_lists_words_with_their_entropy(tab):
    """The values in nats are those of plain transformers."""
    tab.mode("Score")
    tab.run("The old man the boats")
    tab.page.get_by_text("Words and entropy").click()
    rows = tab.page.locator("#score-result tbody tr")
    expect(rows.locator("th")).to_have_text(["The", "·old", "·man", "·the", "·boats"])
    shown = [float(text) * math.log(2) for text in rows.last.locator("td").all_inner_texts()]
    assert shown == pytest.approx([11.1941, 11.8291, 7.4660], abs=0.01)


def test_generated_characters_show_whole(tab):
    tab.run("東京は日本の首", temperature=0, max_tokens=2, token_healing=False)
    assert tab.tokens.all_text_contents() == ["都"]
    assert tab.run("東京は日本の首", max_tokens=1) == "東京は日本の首"


def test_each_continue_after_a_stop_writes_a_line(tab):
    texts = [tab.run("Monday\nTuesday\nWednes", temperature=0, stop="\\n"), tab.run(), tab.run()]
    assert [text.split("\n")[-1] for text in texts] == ["Wednesday", "Thursday", "Friday"]
    tab.type_at(0, "Days\n")
    assert tab.run().endswith("\nFriday\nSaturday")


def test_each_continue_after_a_stop_writes_a_paragraph(tab):
    texts = [tab.run("Monday.\n\nTuesday.\n\nWednes", temperature=0, stop="\\n"), tab.run()]
    assert [text.split("\n\n")[-1] for text in texts] == ["Wednesday.", "Thursday."]


def test_compare_ranks_continuations_with_bars(tab):
    """The logprobs are those of plain transformers."""
    tab.mode("Compare")
    tab.page.get_by_label("Continuations").fill("Rome\nParis")
    tab.run("Q: What is the capital of France?\nA: ")
    result = tab.page.locator("#compare-result")
    expect(result.locator("strong")).to_have_text(["Paris", "Rome"])
    expect(result.locator("small")).to_contain_text(["logprob -1.11", "logprob -7.79"])
    expect(result.locator("b")).to_have_text(["99.9%", "0.13%"])
    shares = result.locator(".bar").evaluate_all(
        "bars => bars.map(bar => parseFloat(bar.style.getPropertyValue('--share')))"
    )
    assert shares == pytest.approx([99.874, 0.126], abs=0.002)
    expect(result).to_contain_text('last " " is scored with each continuation')
    assert "'logprob': -1.10" in output_of(tab.copied(result, "Python"), "Python")
    tab.continuations.fill(" \\times 3\n \\cdot 3")
    tab.run("In LaTeX, multiplication is written $2")
    expect(result.locator("strong")).to_have_text([" \\times 3", " \\cdot 3"])
    shares = [float(text[:-1]) for text in result.locator("b").all_inner_texts()]
    assert shares == pytest.approx([74, 26], abs=1)
