"""Compare's list of continuations, and the lists among the settings."""

import pytest
from playwright.sync_api import expect

ASKS_BEFORE_CLOSING = "() => !dispatchEvent(new Event('beforeunload', { cancelable: true }))"


def compared(tab):
    tab.mode("Compare")
    tab.run()
    return tab.sent[-1]["continuations"]


def wait_until_it_asks(tab, *, asks=True):
    """Tabs hear of each other's lists a moment later."""
    tab.page.wait_for_function(f"() => ({ASKS_BEFORE_CLOSING})() === {str(asks).lower()}")


def test_backslashes_are_escapes_only_where_the_page_says_so(tab):
    tab.unfold()
    tab.set(banned_strings="\\times")
    expect(tab.page.get_by_text("Read as ⇥imes")).to_be_visible()
    tab.mode("Compare")
    tab.continuations.fill(" \\times\n\\n\\\\")
    tab.run()
    assert tab.sent[-1]["continuations"] == [" \\times", "\\n\\\\"]
    tab.reload()
    expect(tab.field("escapes")).not_to_be_checked()
    tab.run(escapes=True)
    assert tab.sent[-1]["continuations"] == [" \times", "\n\\"]


def test_the_page_says_how_it_read_each_list(tab):
    tab.unfold()
    for name, typed, note in [
        ("banned_strings", "little, girl", "little,·girl (1 string"),
        ("banned_strings", 'little \n\n"girl"', 'little· "girl" (2 strings'),
        ("stop", "bytes: a; b", "bytes:·a;·b (1 string"),
        ("dry_sequence_breakers", "\\n :", "↵·: (1 string"),
    ]:
        tab.set(**{name: typed})
        expect(tab.page.locator(f"[name={name}] + small")).to_have_text(
            f"Read as {note}, one a line)"
        )


@pytest.mark.parametrize(("escapes", "meant"), [(False, " \\theta"), (True, " \theta")])
def test_a_new_tab_gets_the_last_list_with_its_own_box(tab, new_tab, scripted, escapes, meant):
    other = new_tab(scripted)
    tab.mode("Compare")
    tab.continuations.fill(" first")
    tab.set(escapes=not escapes)
    other.mode("Compare")
    other.set(escapes=escapes)
    other.continuations.fill(" \\theta")
    # The tabs' messages arrive in order, so this one shows that the list's has.
    other.text.fill("Heard")
    expect(tab.versions.last).to_contain_text("Heard")
    tab.mode("Write")
    tab.set(temperature=0.3)
    third = new_tab(scripted)
    expect(third.field("temperature")).to_have_value("0.3")
    assert compared(third) == [meant]
    tab.reload()
    expect(tab.continuations).to_have_value(" first")
    expect(tab.field("escapes")).to_be_checked(checked=not escapes)


def test_importing_keeps_what_the_lines_of_both_lists_mean(tab):
    tab.mode("Compare")
    empty = tab.downloaded()
    for ours, theirs, escapes, meant in [
        (" \\theta", "", True, [" \\theta"]),
        (" \\theta", " a", True, [" a", " \\theta"]),
        (" \\theta\n \\pi", "\\n", True, ["\n", " \\theta", " \\pi"]),
        ("\\n", " \\nu", False, [" \\nu", "\n"]),
        (" a", "\\n", True, ["\n", " a"]),
    ]:
        tab.continuations.fill(ours)
        tab.set(escapes=not escapes)
        settings = empty["settings"] | {"escapes": escapes}
        for _ in range(2):
            tab.import_(empty | {"settings": settings, "continuations": theirs})
            expect(tab.page.get_by_role("status")).to_contain_text("Imported")
            assert compared(tab) == meant


def test_closing_asks_only_if_a_list_could_be_lost(tab, new_tab, scripted):
    tab.mode("Compare")
    tab.continuations.fill(" mine")
    other = new_tab(scripted)
    expect(other.continuations).to_have_value(" mine")
    assert not tab.page.evaluate(ASKS_BEFORE_CLOSING)
    other.continuations.fill(" theirs")
    # The stored list is at risk too, since the first tab would store its own over it.
    wait_until_it_asks(other)
    wait_until_it_asks(tab)
    with tab.page.expect_event("dialog") as asked:
        tab.page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    wait_until_it_asks(other, asks=False)
