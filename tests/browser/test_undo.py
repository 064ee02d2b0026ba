"""Undo and Redo, which go through what the editor has shown and touch nothing else."""

import pytest
from playwright.sync_api import expect


def after(tab, key, times=1):
    """The text after each press of a key, wherever the focus is."""
    texts = []
    for _ in range(times):
        tab.page.keyboard.press(key)
        texts.append(tab.text.input_value())
    return texts


def test_a_deleted_sentence_returns_after_a_run_a_pick_and_a_visit(tab):
    tab.text.fill("One. Two. Three.")
    tab.text.evaluate("node => node.setSelectionRange(10, 10)")
    after(tab, "Backspace", 5)
    shown = ["One. Two. Three.", "One. Three.", tab.run(), tab.pick(1, 1), "One. Three."]
    tab.versions.first.click()
    assert after(tab, "Control+z", 4) == shown[-2::-1]
    assert after(tab, "Control+Shift+z", 5) == [*shown[1:], shown[-1]]
    expect(tab.versions).to_have_count(3)
    tab.button("Undo").click()
    expect(tab.tokens).to_have_count(6)
    tab.button("Delete").click()
    assert after(tab, "Control+z") == ["One. Three."]


def test_a_step_is_a_word_or_a_burst(tab):
    tab.page.clock.set_fixed_time(2e9)
    tab.button("New").click()
    tab.page.keyboard.type("An old to")
    tab.page.clock.set_fixed_time(2e9 + 5)
    tab.page.keyboard.type("wer")
    assert after(tab, "Control+z", 3) == ["An old to", "An old", "An"]
    assert after(tab, "Control+y") == ["An old"]
    tab.page.keyboard.type("!")
    expect(tab.button("Redo")).to_be_disabled()
    keyboard = tab.page.context.new_cdp_session(tab.page)
    for text in ("t", "to", "とう"):
        composed = {"text": text, "selectionStart": 1, "selectionEnd": 1}
        keyboard.send("Input.imeSetComposition", composed)
    keyboard.send("Input.insertText", {"text": "塔"})
    expect(tab.text).to_have_value("An old!塔")
    assert after(tab, "Control+z", 2) == ["An old!", "An old"]


def test_much_that_is_undone_stays_in_the_tree(tab):
    tab.button("New").click()
    for letter in "abcdef":
        tab.page.keyboard.insert_text(" " + letter * 50)
    written = tab.text.input_value()
    assert after(tab, "Control+z", 6)[-1] == ""
    tab.reload()
    assert [each["text"] for each in tab.downloaded()["versions"]][1:] == [written, ""]


def test_the_text_and_the_settings_never_undo_each_other(tab):
    tab.unfold()
    bans = tab.field("banned_strings")
    tab.text.fill("Once")
    bans.press_sequentially("ban")
    tab.run()
    tab.text.click()
    assert after(tab, "Control+z")[-1] == "Once"
    after(tab, "Control+z", 3)
    expect(bans).to_have_value("ban")
    tab.text.fill("Mine")
    bans.press("s")
    assert after(tab, "Control+z", 2) == ["Mine", "Mine"]
    assert "s" not in bans.input_value()


@pytest.mark.parametrize("continued", [False, True])
def test_a_second_text_is_its_own_again_after_undo_and_redo(tab, continued):
    first = tab.run("Once")
    tab.page.clock.set_fixed_time(2e9)
    tab.button("New").click()
    tab.page.keyboard.type("Second story")
    second = tab.run() if continued else "Second story"
    before = tab.downloaded()["versions"]
    steps = 4 if continued else 3
    for _ in range(2):
        assert after(tab, "Control+z", steps)[-1] == first
        assert after(tab, "Control+Shift+z", steps)[-1] == second
        assert tab.downloaded()["versions"] == before
    tab.versions.first.click()
    tab.button("Delete").click()
    tab.reload()
    assert tab.downloaded()["versions"] == before[2:]


def test_typing_that_is_half_redone_belongs_to_its_own_text(tab):
    tab.run("Once")
    tab.page.clock.set_fixed_time(2e9)
    tab.button("New").click()
    tab.page.keyboard.type("Second story")
    tab.run()
    after(tab, "Control+z", 4)
    assert after(tab, "Control+Shift+z", 2) == ["", "Second"]
    tab.versions.first.click()
    tab.button("Delete").click()
    assert "Second" in [each["text"] for each in tab.downloaded()["versions"]]


def test_undo_leaves_the_caret_after_a_whole_character(tab):
    for before, edited in [("😀", "🈀"), ("👍🏻", "👎🏻")]:
        tab.button("New").click()
        tab.text.fill(f"A {before} b")
        tab.versions.last.click()
        tab.text.fill(f"A {edited} b")
        assert after(tab, "Control+z", 1) == [f"A {before} b"]
        assert tab.text.evaluate("node => node.value.slice(node.selectionStart)") == " b"
