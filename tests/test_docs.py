"""The manual's tables against the code. Its examples are run in tests/clients."""

import json
import re

from completiond.core.loglikelihood.request import LoglikelihoodRequest
from completiond.core.request import CompletionRequest
from completiond.core.spellings import ALIASES
from completiond.dialects.openai.replies import ScoredContinuation
from completiond.engines.embedded.model import Options
from completiond.server.app import create_app
from completiond.service.metrics import Metrics
from completiond.settings import Settings
from tests.support.servers import ROOT


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_every_setting_is_listed_with_its_default():
    settings, arguments = page("configuration").split("## Engine arguments")
    listed = dict(re.findall(r"^\| `(\w+)` \| (\S+) \|", settings, re.MULTILINE))
    assert listed == {
        name: "none" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"
        for name, field in Settings.model_fields.items()
    }
    assert all(f"`{name}`" in arguments for name in Options.model_fields.keys() - listed)


def test_every_request_field_and_metric_is_listed():
    fields, pages = [*CompletionRequest.model_fields, *ALIASES], page("api") + page("writing")
    assert [name for name in fields if f"`{name}`" not in pages] == []
    documented = [*LoglikelihoodRequest.model_fields, *ScoredContinuation.model_fields]
    assert [name for name in documented if f"`{name}`" not in page("scoring")] == []
    names = [
        family.name.removeprefix("completiond_")
        for family in Metrics().collect()
        if family.name.startswith("completiond")
    ]
    assert [name for name in names if f"`{name}" not in page("deployment")] == []


def test_links_lead_somewhere():
    for file in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
            target = file.parent / path if path else file
            assert target.exists(), (file.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [h.replace(",", "").replace(" ", "-") for h in headings]


def test_openapi_describes_every_reply_field():
    schemas = create_app(Settings(), Metrics(), []).openapi()["components"]["schemas"]
    assert len(schemas) > 20
    assert [
        f"{model}.{name}"
        for model, schema in schemas.items()
        for name, field in schema.get("properties", {}).items()
        if not field.get("description")
    ] == []
