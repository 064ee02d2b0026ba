"""Write the tables of docs/reference/settings.md from the settings' own descriptions."""

import json
from pathlib import Path

from completiond.settings import Settings

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/settings.md"
START, END = "<!-- Written by scripts/settings_table.py -->\n", "<!-- End -->\n"


def row(name: str) -> str:
    field = Settings.model_fields[name]
    default = "" if field.default in (None, "", [], {}) else f"`{json.dumps(field.default)}` "
    return f"| `{name}` | {default}| {field.description} |\n"


def with_tables(page: str) -> str:
    tables = "".join(
        f"\n## {title}\n\n| Setting | Default | Meaning |\n| --- | --- | --- |\n"
        + "".join(map(row, names))
        for title, names in Settings.groups().items()
    )
    return f"{page[: page.index(START)]}{START}{tables}\n{page[page.index(END) :]}"


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
