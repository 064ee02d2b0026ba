"""Stop strings, and going on from where one ended a sample."""

import pytest
from playwright.sync_api import expect

from tests.browser.playground import ids


def test_enter_in_the_empty_stop_box_is_a_newline_stop(tab, scripted):
    scripted.engine.script = ids(" one two\nthree")
    tab.field("stop").press("Enter")
    expect(tab.field("stop")).to_have_value("\\n\n")
    assert tab.run("Count:") == "Count: one two"
    expect(tab.endings).to_have_text('Stopped at "\\n"')


def test_continue_goes_on_past_a_stop(tab, scripted):
    scripted.engine.script = ids(" one\nno")
    assert tab.run("A:", stop="\\n", max_tokens=8) == "A: one"
    assert tab.run() == "A: one\n one"
    scripted.engine.script = ids("\nB\nno")
    assert tab.run() == "A: one\n one\n\nB"
    tab.button("Retry").click()
    assert tab.finish() == "A: one\n one\n\nB"


@pytest.mark.parametrize(("stop", "typed"), [("\n", "\\n"), (" User:", " User:")])
def test_continue_goes_past_a_stop_after_edits_before_it(tab, scripted, stop, typed):
    scripted.engine.script = ids(f" one two.{stop} no")
    assert tab.run("A:", stop=typed, max_tokens=8) == "A: one two."
    tab.type_at(0, "Title\n")
    tab.reload()
    tab.type_at(len("Title\nA: one"), " and")
    expected = f"Title\nA: one and two.{stop} one two."
    assert tab.run() == expected
    assert tab.sent[-1]["min_tokens"] == 1
    tab.button("Retry").click()
    assert tab.finish() == expected
    assert tab.sent[-1]["min_tokens"] == 1


def test_a_full_stop_ends_the_same_line_only_if_the_text_before_the_sample_is_kept(tab, scripted):
    scripted.engine.script = ids(" one two.\nno")
    tab.run("A:", stop="\\n", max_tokens=8)
    for edited, put_back in [("A: one three.", "\n"), ("Another text.", "")]:
        tab.versions.nth(1).click()
        tab.run(edited)
        assert tab.sent[-1]["prompt"] == edited + put_back
        tab.button("Undo").click()
        tab.button("Delete").click()


def test_no_stop_is_put_back_after_the_writers_own_ending(tab, scripted):
    scripted.engine.script = ids(" one\nno")
    tab.run("A:", stop="\\n", max_tokens=8)
    for edited in ("A: one more line", "B: one, said the", "A: on", "A: one\n"):
        tab.versions.filter(has_text="sample").last.click()
        tab.run(edited)
        assert tab.sent[-1]["prompt"] == edited
        assert ("min_tokens" in tab.sent[-1]) == edited.endswith("\n")
        tab.button("Undo").click()
        tab.button("Delete").click()


def test_retry_goes_past_a_stop_that_left_every_sample_empty(tab, scripted):
    scripted.engine.script = ids("\nB\nno")
    assert tab.run("A whole line.", stop="\\n", n=2) == "A whole line."
    tab.button("Retry").click()
    assert tab.finish() == "A whole line.\n\nB"
    tab.versions.nth(1).click()
    tab.set(stop="")
    tab.button("Retry").click()
    assert tab.finish() == "A whole line.\nB\nno"
