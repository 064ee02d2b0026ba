"""What one tab shows is never changed or lost by another."""

import math

import pytest
from playwright.sync_api import expect

OCCUPY_DATABASE = """() => new Promise((started) => {
    window.occupied = true;
    indexedDB.open("completiond-playground").onsuccess = ({ target }) => {
        const store = target.result.transaction("document", "readwrite").objectStore("document");
        const again = () => {
            if (occupied) store.get("current").onsuccess = again;
        };
        store.get("current").onsuccess = () => started();
        again();
    };
})"""


def test_two_tabs_keep_each_others_work(tab, new_tab, scripted):
    tab.text.fill("Once")
    other = new_tab(scripted)
    expect(other.text).to_have_value("Once")
    other.text.fill("Once more")
    expect(tab.versions).to_have_count(2)
    scripted.engine.allowed = 2
    tab.start("Once again")
    expect(other.versions).to_have_count(4)
    other.text.fill("Once more, with feeling")
    scripted.engine.allowed = math.inf
    texts = {"Once", "Once more, with feeling", "Once again", tab.finish()}
    other.reload()
    assert {each["text"] for each in other.downloaded()["versions"]} == texts
    shown = tab.text.input_value()
    other.versions.filter(has_text="again").first.click()
    other.button("Delete").click()
    expect(other.warnings).to_contain_text("stays, since another tab shows it")
    expect(tab.text).to_have_value(shown)
    tab.reload()
    expect(tab.text).to_have_value(shown)
    expect(tab.versions).to_have_count(3)


def test_a_tab_keeps_its_text_mode_settings_and_continuations(tab, new_tab, scripted):
    tab.text.fill("Scored")
    other = new_tab(scripted)
    other.mode("Score")
    other.run()
    tab.text.fill("Typed over")
    expect(other.versions).to_have_count(2)
    expect(other.text).to_have_value("Scored")
    expect(other.page.locator("#score-outdated")).to_be_hidden()
    tab.mode("Compare")
    tab.continuations.fill(" mine")
    other.mode("Compare")
    other.continuations.fill(" theirs")
    other.mode("Write")
    other.set(temperature=0.1)
    other.text.fill("Elsewhere")
    expect(tab.versions).to_have_count(3)
    for look in (lambda: None, tab.reload):
        look()
        expect(tab.text).to_have_value("Typed over")
        expect(tab.continuations).to_have_value(" mine")
        expect(tab.page.get_by_role("radio", name="Compare")).to_be_checked()
        expect(tab.field("temperature")).to_have_value("0.8")
    other.reload()
    expect(other.text).to_have_value("Elsewhere")
    expect(other.continuations).to_have_value(" theirs")
    expect(other.field("temperature")).to_have_value("0.1")


def leave_in_a_stream(tab, other, scripted, *, closes):
    """Its last token comes once the database is busy. Returns its text."""
    scripted.engine.allowed = 2
    tab.start("Typed")
    expect(tab.tokens).to_have_count(2)
    other.page.evaluate(OCCUPY_DATABASE)
    scripted.engine.allowed = 3
    expect(tab.tokens).to_have_count(3)
    shown = tab.text.input_value()
    if closes:
        with tab.page.expect_event("close"):
            tab.page.close(run_before_unload=True)
    else:
        tab.page.reload()
    # Other tabs see localStorage change a moment later.
    other.page.wait_for_function("() => localStorage.length")
    other.page.evaluate("occupied = false")
    return shown


@pytest.mark.parametrize("closes", [False, True], ids=["reload", "close"])
def test_leaving_loses_nothing_while_the_database_is_busy(tab, new_tab, scripted, closes):
    shown = leave_in_a_stream(tab, new_tab(scripted), scripted, closes=closes)
    tab = new_tab(scripted) if closes else tab
    expect(tab.text).to_have_value(shown)
    tab.page.wait_for_function("() => !localStorage.length")
    tab.reload()
    expect(tab.text).to_have_value(shown)


def test_a_deleted_version_does_not_come_back_from_a_closed_tab(tab, new_tab, scripted):
    leave_in_a_stream(tab, other := new_tab(scripted), scripted, closes=True)
    expect(other.versions).to_have_count(3)
    other.versions.last.click()
    other.button("Delete").click()
    other.page.wait_for_function("() => !localStorage.length")
    other.reload()
    expect(other.versions).to_have_count(2)
