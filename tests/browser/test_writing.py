"""The editor, the tree of versions and the samples, on a scripted engine."""

import math

import pytest
from playwright.sync_api import expect

from tests.browser.playground import PARAGRAPHS, HeldEngine, ids
from tests.support.scripted import model_files, scripted_server


def test_the_text_grows_and_can_be_edited_between_rounds(tab):
    first = tab.run("Once")
    expect(tab.tokens).to_have_count(4)
    assert first == "Once" + "".join(tab.tokens.all_text_contents())
    tab.text.press("Control+End")
    tab.text.press_sequentially(" and then")
    second = tab.run()
    assert tab.sent[-1]["prompt"] == f"{first} and then"
    assert second == f"{first} and then" + "".join(tab.tokens.all_text_contents()[4:])
    expect(tab.tokens).to_have_count(8)
    expect(tab.versions.locator("small")).to_have_text(["text", "sample", "edit", "sample"])


def test_an_edit_clears_the_tints_after_it_and_undoing_it_leaves_no_version(tab, scripted):
    scripted.engine.script = ids(" one two three four")
    tab.run("Count:")
    tab.text.evaluate("node => node.setSelectionRange(14, 14)")
    tab.text.press("x")
    expect(tab.text).to_have_value("Count: one twox three four")
    expect(tab.tokens).to_have_text([" one", " two"])
    tab.text.press("Control+z")
    expect(tab.tokens).to_have_count(4)
    expect(tab.versions).to_have_count(2)


def test_earlier_versions_can_be_reached(tab):
    texts = {"Once", tab.run("Once"), tab.pick(2, 0), tab.pick(1, 1)}
    tab.field("temperature").press("Enter")
    texts.add(tab.finish())
    tab.button("Retry").click()
    texts.add(tab.finish())
    expect(tab.versions).to_have_count(6)
    reached = set()
    for version in tab.versions.all():
        version.click()
        reached.add(tab.text.input_value())
    assert reached == texts
    assert len(texts) == 6


def test_typing_over_a_long_text_keeps_it(tab):
    tab.text.fill(PARAGRAPHS)
    tab.text.fill("x")
    tab.versions.first.click()
    expect(tab.text).to_have_value(PARAGRAPHS)


def test_new_keeps_the_old_text_and_delete_takes_a_version_with_its_descendants(tab):
    tab.run("Once")
    tab.run()
    tab.button("New").click()
    expect(tab.text).to_be_focused()
    expect(tab.text).to_have_value("")
    tab.versions.nth(1).click()
    tab.button("Delete").click()
    expect(tab.text).to_have_value("Once")
    tab.reload()
    expect(tab.versions).to_have_text(["Once text", "Empty text"])


def test_a_replay_lets_the_other_samples_finish(tab, scripted):
    scripted.engine.allowed = 2
    tab.start("Once", n=3)
    tab.samples.nth(1).get_by_role("button", name="Replay").click()
    expect(tab.endings).to_have_text(["Writing…"] * 4)
    scripted.engine.allowed = math.inf
    done = "Reached Max tokens"
    expect(tab.endings).to_have_text([done] * 3 + [f"{done} · Replay: the same text"])
    texts = tab.samples.locator(".text").all_text_contents()
    assert texts[3] == texts[1] != texts[0]
    scripted.engine.script = ids(" one two three four")
    tab.samples.first.get_by_role("button", name="Replay").click()
    expect(tab.endings.last).to_contain_text("Replay: the text differs")


def test_typing_during_a_stream_loses_neither_text(tab, scripted):
    scripted.engine.script, scripted.engine.allowed = ids(" one two three four"), 2
    tab.start("Count:")
    expect(tab.text).to_have_value("Count: one two")
    tab.text.press("!")
    scripted.engine.allowed = math.inf
    assert tab.finish() == "Count: one two!"
    tab.button("Show it").click()
    expect(tab.text).to_have_value("Count: one two three four")


def test_stop_keeps_the_text_and_the_focus_and_frees_the_server(tab, scripted):
    scripted.engine.allowed = 2
    tab.start("Once")
    expect(tab.tokens).to_have_count(2)
    tab.button("Stop").press("Enter")
    expect(tab.endings).to_have_text("Stopped by you")
    expect(tab.button("Stop")).to_be_disabled()
    expect(tab.button("Stop")).to_be_focused()
    expect(tab.tokens).to_have_count(2)
    expect(tab.error).to_be_hidden()
    scripted.wait_until_idle()


@pytest.mark.parametrize("size", [(1280, 720), (360, 640)])
def test_new_text_and_errors_are_in_view(tab, size):
    tab.page.set_viewport_size({"width": size[0], "height": size[1]})
    tab.text.fill(PARAGRAPHS)
    tab.set(max_tokens=100)
    tab.page.locator("#sheet").evaluate("node => node.scrollTo(0, 0)")
    tab.field("seed").press("Enter")
    tab.finish()
    expect(tab.tokens.last).to_be_in_viewport()
    tab.unfold()
    tab.set(temperature=9)
    tab.field("key").press("Enter")
    expect(tab.error).to_be_in_viewport(ratio=1)


def test_the_tints_wrap_as_the_text_does_and_typing_stays_in_view(tab):
    tab.run(PARAGRAPHS + "\t שלום 東京 " + "x" * 300, max_tokens=30)
    tab.text.press("Control+End")
    tab.text.press_sequentially("\n" * 6)
    heights = tab.text.evaluate(
        """text => {
            const sheet = text.parentNode, laid = sheet.firstElementChild.offsetHeight;
            const hidden = sheet.scrollHeight - sheet.scrollTop - sheet.clientHeight;
            text.style.height = 0;
            return [laid, text.scrollHeight, hidden];
        }"""
    )
    assert heights[0] == heights[1]
    assert heights[2] < 30


def test_a_text_may_outgrow_the_window_and_is_cut_in_steps(tab, scripted):
    assert len(tab.run(PARAGRAPHS * 2)) > len(PARAGRAPHS * 2)
    expect(tab.warnings).to_contain_text("The text has outgrown the window")
    tab.run()
    (first, _), (second, _) = scripted.engine.generated[-2:]
    assert second[:800] == first[:800]
    tab.button("Replay").click()
    expect(tab.endings.last).to_contain_text("the same text")


def test_picking_the_end_of_text_ends_the_text(tab):
    tab.run("Once")
    kept = "Once" + "".join(tab.tokens.all_text_contents()[:2])
    tab.point(2)
    tab.alternatives.filter(has_text="end of text").click()
    expect(tab.endings).to_have_text("The text ends here")
    assert tab.finish() == kept
    assert len(tab.sent) == 1


def test_the_alternatives_cover_no_text(tab):
    tab.run("Once", max_tokens=200)
    tab.point(0)
    sheet, first = tab.page.locator("#sheet").bounding_box(), tab.alternatives.first.bounding_box()
    assert first["y"] >= sheet["y"] + sheet["height"]


def test_the_keyboard_alone(tab, scripted):
    scripted.engine.script = ids(" one two three four")
    press = tab.page.keyboard.press
    tab.text.fill("Count:")
    press("Control+Enter")
    tab.finish()
    press("Control+ArrowLeft")
    press("ArrowLeft")
    expect(tab.page.locator(".open")).to_have_text(" three")
    for key in ("Tab", "Home", "ArrowRight", "Enter"):
        press(key)
    picked = model_files().tokenizer.decode([300]).text
    assert tab.finish() == f"Count: one two{picked} one two three four"
    expect(tab.alternatives.nth(1)).to_be_focused()
    tab.button("Delete").focus()
    for key in ("Tab", "ArrowUp"):
        press(key)
    expect(tab.text).to_have_value("Count: one two three four")
    scripted.engine.allowed = 1
    press("Control+Shift+Enter")
    expect(tab.text).to_have_value("Count: one")
    press("Escape")
    expect(tab.endings).to_have_text("Stopped by you")


def test_markup_and_carriage_returns_stay_text(tab, scripted):
    markup = '<img src=x onerror="alert(1)"><b>\r\n'
    scripted.engine.script = ids(markup)
    tab.run("<b>", max_tokens=len(ids(markup)))
    tab.text.press("Control+End")
    tab.text.press("!")
    tab.run()
    assert tab.sent[-1]["prompt"] == f"<b>{markup}!"
    expect(tab.samples).to_contain_text(markup.strip())
    tab.mode("Compare")
    tab.page.get_by_label("Continuations").fill("<img src=x>")
    tab.run()
    expect(tab.page.locator("#compare-result strong")).to_have_text("<img src=x>")
    expect(tab.page.locator("main img, nav img, nav b, #editor b")).to_have_count(0)
    assert "default-src 'none'" in scripted.http.get("/").headers["Content-Security-Policy"]


def test_every_setting_behind_the_fold_is_sent(tab):
    numbers = {
        "top_k": 40,
        "typical_p": 0.9,
        "top_n_sigma": 1.5,
        "temperature_last": True,
        "repetition_penalty": 1.1,
        "repetition_penalty_range": 64,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.2,
        "dry_multiplier": 0.8,
        "dry_base": 1.5,
        "dry_allowed_length": 3,
        "dry_range": 128,
        "xtc_probability": 0.5,
        "xtc_threshold": 0.2,
    }
    lists = {"banned_strings": ["a tapestry", "delve"], "dry_sequence_breakers": ["\n", ":"]}
    expect(tab.field("banned_strings")).to_be_hidden()
    tab.run()
    assert tab.sent[-1].keys().isdisjoint(numbers | lists)
    tab.unfold()
    tab.run(banned_strings="a tapestry\ndelve", dry_sequence_breakers="\\n\n:", **numbers)
    assert tab.sent[-1].items() >= (numbers | lists).items()
    tab.reload()
    expect(tab.page.locator("summary")).to_contain_text("Set: Banned strings, Top-k")


def test_a_sample_that_cannot_avoid_its_bans_says_so(tab, scripted):
    scripted.engine.script = ids(" delve") * 4
    tab.unfold()
    assert tab.run("We", banned_strings="Delve") == "We"
    expect(tab.endings).to_have_text("Found no way around the banned strings")


def test_choosing_an_adapter(new_tab):
    with scripted_server(HeldEngine(), aliases=["pirate", "plain"]) as server:
        models = server.http.get("/v1/models").json()
        models["data"][1]["parent"] = models["data"][0]["id"]
        tab = new_tab(server, lambda p: p.route("**/v1/models", lambda r: r.fulfill(json=models)))
        choice = tab.page.get_by_label("Adapter")
        expect(choice.locator("option")).to_have_text(["None", "pirate"])
        choice.select_option("pirate")
        tab.reload()
        tab.run(max_tokens=2, token_healing=False)
        assert tab.sent[-1]["model"] == "pirate"
        tab.mode("Score")
        tab.run()
        assert tab.sent[-3]["model"] == "pirate"
        del models["data"][1]
        tab.reload()
        tab.run()
        expect(tab.error).to_contain_text("no longer has the adapter pirate")


def test_score_takes_a_text_longer_than_the_window(tab, scripted):
    text = PARAGRAPHS * 2 + " It was dark." * 50
    tab.mode("Score")
    tab.run(text)
    # With a salt, no window comes from the score cache, and the engine sees them all.
    (row,) = scripted.post("/v1/loglikelihood", continuations=text, cache_salt="new").json()["data"]
    assert row["token_count"] > 1024
    expect(tab.tokens).to_have_count(row["token_count"])
    assert "".join(tab.tokens.all_text_contents()) == text
    expect(tab.page.locator("#score-result")).to_contain_text(f"Logprob{row['logprob']:.2f}")
    expect(tab.warnings).to_contain_text("do not fit the window")
    # The engine has the document's start before the tokens, and so one id more.
    windows = [list(seen) for seen, _ in scripted.engine.scored[-3:]]
    for token, seen in [(1022, windows[0][:-1]), (1023, windows[1][:512]), (-3, windows[2][:-3])]:
        with tab.page.expect_request("**/v1/completions") as asked:
            tab.point(token)
        assert asked.value.post_data_json["prompt"] == seen
    expect(tab.alternatives.first).to_be_visible()
    tab.text.press("x")
    expect(tab.page.get_by_text("has changed since this score")).to_be_visible()


def test_a_double_click_makes_one_branch_and_retry_keeps_its_pick(tab):
    tab.run("Once")
    tab.point(1)
    tab.alternatives.nth(1).dblclick()
    tab.finish()
    expect(tab.versions).to_have_count(3)
    picked = tab.page.locator("#tints .picked").text_content()
    tab.button("Retry").click()
    tab.finish()
    expect(tab.versions.locator("small")).to_have_text(["text", "sample", "branch", "branch"])
    assert tab.page.locator("#tints .picked").text_content() == picked
    assert tab.sent[-1]["prompt"] == tab.sent[-2]["prompt"]


def test_only_whole_characters_enter_the_text(tab, scripted):
    scripted.engine.script = ids(" 🍵 🍵")
    assert tab.run("Tea", max_tokens=5) == "Tea 🍵 "
    expect(tab.endings).to_have_text("Reached Max tokens inside a character")
    scripted.engine.script = [*ids("🍵")[:-1], *ids(" hot")]
    assert tab.run(max_tokens=len(scripted.engine.script)) == "Tea 🍵  hot"
    tab.reload()
    expect(tab.unsaved).to_be_hidden()


def test_typing_while_a_run_waits_leaves_a_way_to_its_result(tab, scripted):
    scripted.engine.script, scripted.engine.allowed = ids(" one two three four"), 0
    tab.start("Count:")
    tab.text.press("!")
    scripted.engine.allowed = math.inf
    assert tab.finish() == "Count:!"
    tab.button("Show it").click()
    expect(tab.text).to_have_value("Count: one two three four")
    expect(tab.button("Show it")).to_be_hidden()


def test_the_trees_labels_have_whole_characters(tab):
    long = "x" * 79
    for before, after, label in [
        ("A 😀 b", "A 😢 b", "😢"),
        ("A 😀 b", "A 🈀 b", "🈀"),
        ("A 👍🏻 b", "A 👍🏿 b", "👍🏿"),
        ("A 🇫🇷 b", "A 🇫🇮 b", "🇫🇮"),
        ("A 😀😢 b", "A 😢 b", "😀"),
        ("A 👍🏿 b", "A 👍🏻👍🏿 b", "👍🏻"),
        ("A", f"A{long}😀 b", f"{long}😀"),
    ]:
        tab.button("New").click()
        tab.text.fill(before)
        tab.versions.last.click()
        tab.text.fill(after)
        expect(tab.versions.last.locator("span")).to_have_text(label)


@pytest.mark.parametrize(("written", "rest"), [(" one two", ""), ("house two", "house")])
def test_after_a_pick_the_caret_is_after_the_word(tab, scripted, written, rest):
    scripted.engine.script = ids(" a light went out")
    tab.run("Then")
    scripted.engine.script, scripted.engine.allowed = ids(written), 1
    tab.set(max_tokens=2)
    tab.point(1)
    tab.alternatives.filter(has_text="light").click()
    expect(tab.tokens).to_have_count(3)
    scripted.engine.allowed = math.inf
    assert tab.finish() == f"Then a light{written}"
    expect(tab.page.locator(".open")).to_have_text(" light")
    tab.text.press("!")
    expect(tab.text).to_have_value(f"Then a light{rest}!{written.removeprefix(rest)}")
