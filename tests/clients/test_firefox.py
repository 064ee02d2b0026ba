"""The playground in a stock Firefox, which Playwright cannot drive."""

import json
import shutil
from pathlib import Path

import pytest
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

SAMPLE = Path(__file__).parents[1] / "browser/samples/document-1.json"


class Page:
    def __init__(self, firefox):
        self.firefox = firefox

    def __call__(self, selector):
        return self.firefox.find_element(By.CSS_SELECTOR, selector)

    @property
    def text(self):
        return self("#text").get_property("value")

    def until(self, condition):
        return Wait(self.firefox, timeout=30).until(lambda _: condition())

    def ready(self):
        self.until(lambda: "SmolLM2" in self("#model").text)

    def run(self):
        self("#run").click()
        self.until(lambda: self("#stop").get_attribute("aria-disabled") == "true")
        return self.text


@pytest.fixture
def page(server, tmp_path):
    program = shutil.which("firefox") or shutil.which("firefox-esr")
    assert program, "Install Firefox."
    options = {"headless": True, "port": 0, "gecko_log": str(tmp_path / "log")}
    firefox = Marionette(bin=program, app="fxdesktop", **options)
    try:
        firefox.start_session({"strictFileInteractability": False})
        firefox.timeout.implicit = 60
        firefox.navigate(server.url)
        opened = Page(firefox)
        opened("body:not([inert]) [name=key]").send_keys(server.key, Keys.TAB)
        opened.ready()
        yield opened
    finally:
        firefox.cleanup()


def test_write_undo_reload_score_and_import(page, server):
    for name, value in {"max_tokens": "6", "temperature": "0"}.items():
        page(f"[name={name}]").clear()
        page(f"[name={name}]").send_keys(value)
    page("#new").click()
    page("#text").send_keys(start := "It was a beauti")
    whole = start + server.choice(start, temperature=0, max_tokens=6, token_healing=True)["text"]
    assert page.run() == whole
    for expected in (start, "It was a"):
        page("#text").send_keys(Keys.CONTROL, "z")
        assert page.text == expected
    page("#redo").click()
    page("#redo").click()
    page.firefox.refresh()
    page.ready()
    assert page.text == whole

    page("label:has([value=score])").click()
    page.run()
    (row,) = server.post("/v1/loglikelihood", continuations=whole).json()["data"]
    assert float(page("#score-result dd").text) == pytest.approx(row["perplexity"], abs=0.01)
    page("#score-result summary").click()
    assert page("#score-result tbody th").text == "It"

    stored = json.loads(SAMPLE.read_text())
    (current,) = [each for each in stored["versions"] if each["id"] == stored["current"]]
    page("[type=file]").send_keys(str(SAMPLE))
    page.until(lambda: page.text == current["text"])
