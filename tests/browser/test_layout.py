"""What is in view, on small screens too."""

import pytest
from playwright.sync_api import expect


def test_dark_and_narrow(tab):
    def colours():
        return tab.text.evaluate("n => [n, document.body].map(e => getComputedStyle(e).color)")

    light = colours()
    tab.page.emulate_media(color_scheme="dark")
    assert set(colours()).isdisjoint(light)
    tab.page.set_viewport_size({"width": 340, "height": 700})
    tab.unfold()
    tab.run("x" * 200, n=2)
    tab.point(-1)
    expect(tab.alternatives.first).to_be_in_viewport()
    for mode in ("Write", "Score", "Compare"):
        tab.mode(mode)
        if mode == "Compare":
            tab.page.get_by_label("Continuations").fill("y" * 200)
        tab.run()
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_phone_shows_the_ending_and_a_replay_comes_into_view(tab):
    tab.page.set_viewport_size({"width": 375, "height": 667})
    tab.run("Once", n=4, max_tokens=20)
    expect(tab.page.get_by_text("Reached Max tokens").first).to_be_in_viewport(ratio=1)
    tab.button("Replay").first.click()
    expect(tab.page.get_by_text("Replay: the same text")).to_be_in_viewport()


@pytest.mark.parametrize("size", [(1366, 650), (900, 560)])
def test_a_short_window_shows_the_ending_of_a_long_sample(tab, size):
    tab.page.set_viewport_size({"width": size[0], "height": size[1]})
    tab.run("Once", max_tokens=300)
    expect(tab.page.get_by_text("Reached Max tokens").first).to_be_in_viewport(ratio=1)


def test_the_focused_alternative_is_in_view_on_a_phone(tab):
    tab.page.set_viewport_size({"width": 375, "height": 667})
    tab.run("Once", logprobs=8)
    tab.point(1)
    focused = tab.page.locator("#alternatives :focus")
    for key in ("Tab", *["ArrowLeft"] * 4, "Home", *["ArrowRight"] * 6):
        tab.page.keyboard.press(key)
        # Scrolling goes by whole pixels.
        expect(focused).to_be_in_viewport(ratio=0.98)
    tab.page.keyboard.press("Enter")
    tab.finish()
    expect(focused).to_be_in_viewport(ratio=0.98)
    tab.page.keyboard.press("End")
    tab.point(0)
    expect(tab.alternatives.first).to_be_in_viewport(ratio=0.98)
