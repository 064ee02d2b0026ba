"""The playground as its user handles it, and an engine that a test can hold back."""

import asyncio
import json
import math

from playwright.sync_api import expect

from tests.support.scripted import ScriptedEngine, model_files

KEY = "test-key"
END_OF_TEXT = 0
PARAGRAPHS = "\n\n".join(["The keeper climbed the stairs and looked at the sea. " * 5] * 12)


def ids(text):
    return model_files().tokenizer.encode(text).ids


class HeldEngine(ScriptedEngine):
    """Each sequence waits after `allowed` tokens. The end of text is always an alternative."""

    allowed = math.inf

    async def generate(self, request):
        sent = 0
        async for step in super().generate(request):
            while sent >= self.allowed:  # noqa: ASYNC110 (The test's thread sets it.)
                await asyncio.sleep(0.01)
            sent += 1
            [token] = step.tokens
            token.top[-1] = (END_OF_TEXT, -9.0)
            # Tests count the tints, and a random part of a character would have none of its own.
            if not self.script and model_files().tokenizer.decode([token.id]).unfinished:
                token = token._replace(id=token.id + 1)
            yield step._replace(tokens=[token])


class Playground:
    def __init__(self, page):
        self.page = page
        self.text = page.get_by_role("textbox", name="Text", exact=True)
        self.continuations = page.locator("#continuations")
        self.tokens = page.locator("#tints .token")
        self.alternatives = page.get_by_role("toolbar", name="Alternatives").get_by_role("button")
        self.versions = page.get_by_role("toolbar", name="Versions").get_by_role("button")
        self.samples = page.locator(".sample")
        self.endings = page.locator(".ending")
        self.error = page.locator("#error")
        self.warnings = page.locator("#warnings")
        self.unsaved = page.locator("#unsaved")
        self.sent = []
        page.on("request", lambda r: r.method == "POST" and self.sent.append(r.post_data_json))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, name):
        return self.page.locator(f"[name={name}]")

    def ready(self):
        expect(self.page.locator("#model")).to_contain_text("SmolLM2-135M")

    def reload(self):
        self.page.reload()
        self.ready()

    def set(self, **fields):
        for name, value in fields.items():
            if isinstance(value, bool):
                self.field(name).set_checked(value)
            else:
                self.field(name).fill(str(value))

    def mode(self, name):
        self.page.get_by_role("radio", name=name).check()

    def unfold(self):
        self.page.get_by_text("Bans and more samplers").click()

    def start(self, text=None, **fields):
        if text is not None:
            self.text.fill(text)
        self.set(**fields)
        self.page.locator("#run").click()

    def finish(self):
        expect(self.button("Stop")).to_be_disabled()
        return self.text.input_value()

    def run(self, text=None, **fields):
        self.start(text, **fields)
        return self.finish()

    def type_at(self, offset, text):
        self.text.focus()
        self.text.evaluate("(node, at) => node.setSelectionRange(at, at)", offset)
        self.page.keyboard.insert_text(text)

    def point(self, number):
        """Click a token. The click lands on the textarea, which lies over the tints."""
        self.tokens.nth(number).click(force=True)

    def pick(self, token, alternative):
        self.point(token)
        self.alternatives.nth(alternative).click()
        return self.finish()

    def copied(self, place, language):
        self.page.evaluate("navigator.clipboard.writeText('')")
        place.get_by_role("button", name=f"Copy as {language}").click()
        expect(self.page.get_by_role("status")).to_have_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def downloaded(self, button="Export"):
        with self.page.expect_download() as download:
            self.button(button).click()
        return json.loads(download.value.path().read_text())

    def import_(self, document):
        data = document if isinstance(document, bytes) else json.dumps(document).encode()
        with self.page.expect_file_chooser() as chooser:
            self.button("Import").click()
        chooser.value.set_files({"name": "story.json", "mimeType": "text/plain", "buffer": data})
