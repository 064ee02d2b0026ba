"""The manual's tables against the code. Its examples are run in tests/clients."""

import re
import tomllib

from completiond.core.loglikelihood.request import LoglikelihoodRequest
from completiond.core.request.completion import CompletionRequest
from completiond.core.request.spellings import ALIASES
from completiond.dialects.openai.rendering.replies import ScoredContinuation
from completiond.engines.embedded.loading.model import Options
from completiond.server.app import create_app
from completiond.service.metrics import Metrics
from completiond.settings import Settings
from scripts.settings_table import with_tables
from tests.support.servers import ROOT


def page(name):
    return (ROOT / "docs/reference" / f"{name}.md").read_text()


def test_the_tables_of_settings_are_current():
    assert page("settings") == with_tables(page("settings")), "Run scripts/settings_table.py."
    listed = re.findall(r"^\| `(\w+)` \|", page("settings"), re.MULTILINE)
    assert sorted(listed) == sorted(Settings.model_fields)
    arguments = Options.model_fields.keys() - listed
    assert [name for name in arguments if f"`{name}`" not in page("models")] == []


def test_guides_are_short_and_the_readme_leads_to_every_page():
    for guide in ROOT.glob("docs/guides/*.md"):
        assert len(guide.read_text().split()) < 600, guide.name
    readme = (ROOT / "README.md").read_text()
    pages = [file.relative_to(ROOT) for file in ROOT.glob("docs/**/*.md")]
    assert [path for path in pages if f"]({path})" not in readme] == []


def test_the_changelog_starts_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_every_request_field_and_metric_is_listed():
    fields, pages = [*CompletionRequest.model_fields, *ALIASES], page("api") + page("sampling")
    assert [name for name in fields if f"`{name}`" not in pages] == []
    documented = [*LoglikelihoodRequest.model_fields, *ScoredContinuation.model_fields]
    assert [name for name in documented if f"`{name}`" not in page("scoring")] == []
    names = [
        family.name.removeprefix("completiond_")
        for family in Metrics().collect()
        if family.name.startswith("completiond")
    ]
    assert [name for name in names if f"`{name}" not in page("server")] == []


def test_links_lead_somewhere():
    for file in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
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
