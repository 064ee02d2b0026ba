"""The document in the browser and in files."""

import json
import random
from pathlib import Path

import pytest
from playwright.sync_api import expect

SAMPLE = json.loads((Path(__file__).parent / "samples/document-1.json").read_text())
SHOWN = next(each for each in SAMPLE["versions"] if each["id"] == SAMPLE["current"])


def with_stored(new_tab, server, document):
    """Opens the page in a browser that holds `document` already."""
    records = {each["id"]: each for each in document["versions"]}
    records |= {name: document[name] for name in ("current", "settings", "continuations")}

    def store(page):
        page.goto(f"{server.url}/health")
        page.evaluate(
            """([version, records]) => new Promise((done) => {
                const request = indexedDB.open("completiond-playground", version);
                request.onupgradeneeded = () => {
                    const store = request.result.createObjectStore("document");
                    for (const [key, value] of Object.entries(records)) store.put(value, key);
                };
                request.onsuccess = () => done(request.result.close());
            })""",
            [document["version"], records],
        )

    return new_tab(server, store)


def by_id(document):
    return document | {"versions": {each["id"]: each for each in document["versions"]}}


def with_damaged_tokens():
    return SAMPLE | {"versions": [*SAMPLE["versions"], SHOWN | {"id": "vz", "tokens": [None]}]}


def test_everything_survives_a_reload_and_the_api_link(tab):
    tab.run("Once", n=3, temperature=0.5, stop="The end")
    tab.samples.locator(".text").nth(1).click()
    before, shown = tab.downloaded(), tab.page.locator("main, nav").all_inner_texts()
    tab.page.get_by_role("link", name="API").click()
    expect(tab.page).to_have_title("completiond API")
    for come_back in (tab.page.go_back, tab.page.reload):
        come_back()
        tab.ready()
        assert tab.downloaded() == before
        expect(tab.page.locator(".seed")).to_have_count(3)
        assert tab.page.locator("nav").inner_text() == shown[1]
        expect(tab.field("temperature")).to_have_value("0.5")
    tab.text.fill("Typed just before the reload")
    tab.reload()
    expect(tab.text).to_have_value("Typed just before the reload")


def test_a_reload_keeps_what_a_stream_had_written(tab, scripted):
    scripted.engine.allowed = 3
    tab.start("Once")
    expect(tab.tokens).to_have_count(3)
    tab.reload()
    expect(tab.tokens).to_have_count(3)


@pytest.mark.parametrize("place", ["browser", "file"])
def test_the_sample_of_format_1_opens(new_tab, scripted, place):
    if place == "browser":
        tab = with_stored(new_tab, scripted, SAMPLE)
    else:
        (tab := new_tab(scripted)).import_(SAMPLE)
    expect(tab.text).to_have_value(SHOWN["text"])
    expect(tab.page.locator(".seed")).to_have_text(f"seed {SHOWN['request']['seed']}")
    expect(tab.field("max_tokens")).to_have_value(SAMPLE["settings"]["max_tokens"])
    exported = tab.downloaded()
    assert exported["continuations"] == SAMPLE["continuations"]
    assert all(each in exported["versions"] for each in SAMPLE["versions"])
    tab.pick(-1, 0)
    expect(tab.versions).to_have_count(len(exported["versions"]) + 1)
    expect(tab.unsaved).to_be_hidden()


def test_continuations_keep_their_escapes_in_a_document_without_that_setting(new_tab, scripted):
    tab = with_stored(new_tab, scripted, SAMPLE | {"continuations": "\\n"})
    tab.mode("Compare")
    tab.run()
    assert tab.sent[-1]["continuations"] == ["\n"]


def test_importing_adds_to_the_document_and_overwrites_nothing(tab):
    tab.text.fill("First draft")
    exported = tab.downloaded()
    tab.import_(exported)
    expect(tab.page.get_by_role("status")).to_have_text("Imported 0 new versions")
    exported["versions"][0]["text"] = "Changed elsewhere"
    tab.import_(exported)
    expect(tab.text).to_have_value("Changed elsewhere")
    tab.import_(exported)
    expect(tab.page.get_by_role("status")).to_have_text("Imported 0 new versions")
    tab.reload()
    assert sorted(tab.versions.locator("span").all_inner_texts()) == [
        "Changed elsewhere",
        "First draft",
    ]


def test_a_newer_or_broken_file_is_refused_whole(tab):
    tab.run("Mine")
    before = tab.downloaded()
    last = len(SAMPLE["versions"]) + 1
    for file, fault in [
        (
            SAMPLE | {"version": 2},
            "is in format 2, from a newer completiond, and this page reads format 1",
        ),
        (json.dumps(SAMPLE).encode()[:-9], "is not JSON, or is cut short"),
        (None, "is not a playground document"),
        (SAMPLE | {"versions": 3}, 'is damaged at "versions"'),
        (SAMPLE | {"settings": []}, 'is damaged at "settings"'),
        (with_damaged_tokens(), f'is damaged at entry {last} of "versions"'),
    ]:
        tab.import_(file)
        expect(tab.error).to_have_text(f"story.json {fault}. Nothing was imported.")
    assert tab.downloaded() == before


def test_versions_whose_parents_are_missing_or_circular_stay_reachable(tab):
    versions = [
        {"id": f"v{name}", "parent": f"v{parent}", "created": created, "text": name, "start": 0}
        for created, (name, parent) in enumerate(["ab", "ba", "cc", "dx"])
    ]
    tab.import_(SAMPLE | {"versions": versions})
    expect(tab.versions).to_have_count(5)


@pytest.mark.parametrize(
    ("document", "message", "readable"),
    [
        (SAMPLE | {"version": 2}, "is in format 2, from a newer completiond", 1),
        (with_damaged_tokens(), "is damaged at entry", len(SAMPLE["versions"])),
    ],
)
def test_a_newer_or_broken_stored_document_is_left_alone(
    new_tab, scripted, document, message, readable
):
    tab = with_stored(new_tab, scripted, document)
    expect(tab.unsaved).to_contain_text(message)
    expect(tab.versions).to_have_count(readable)
    tab.text.fill("New work")
    tab.reload()
    assert by_id(tab.downloaded("Download it")) == by_id(document)
    tab.text.fill("New work")
    tab.button("Replace it").click()
    expect(tab.unsaved).to_be_hidden()
    tab.reload()
    expect(tab.text).to_have_value("New work")
    expect(tab.unsaved).to_be_hidden()


def test_a_full_storage_is_reported_and_saving_resumes(new_tab, scripted):
    def quota(page, **size):
        session = page.context.new_cdp_session(page)
        session.send("Storage.overrideQuotaForOrigin", {"origin": scripted.url, **size})
        return session

    sessions = []
    tab = new_tab(scripted, lambda page: sessions.append(quota(page, quotaSize=50_000)))
    tab.ready()
    text = random.Random(0).randbytes(60_000).hex(" ", 8)
    tab.text.fill(text)
    expect(tab.unsaved).to_contain_text("storage is full. New work is not being saved")
    assert tab.downloaded()["versions"][0]["text"] == text
    sessions[0].send("Storage.overrideQuotaForOrigin", {"origin": scripted.url})
    tab.set(max_tokens=5)
    expect(tab.unsaved).to_be_hidden()
    tab.reload()
    assert tab.text.input_value() == text


def test_the_page_works_without_storage(new_tab, scripted):
    refuse = "indexedDB.open = () => { throw new DOMException('', 'SecurityError'); }"
    tab = new_tab(scripted, lambda page: page.add_init_script(refuse))
    expect(tab.unsaved).to_contain_text("storage cannot be opened")
    text = tab.run("Once", max_tokens=2, token_healing=False)
    assert [each["text"] for each in tab.downloaded()["versions"]] == ["Once", text]
    with tab.page.expect_event("dialog") as asked:
        tab.page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
