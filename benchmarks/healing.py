"""Cut real prose and code inside a word, and count how often the model finishes that word."""

import inspect
import random
import re
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import httpx

from benchmarks.contenders import start
from benchmarks.results import Results

CUTS, CONTEXT = 100, 300
TEXTS = {
    "prose": " ".join(" ".join(topics[name].split()) for name in ("execmodel", "objects", "types")),
    "code": "".join(Path(inspect.getfile(each)).read_text() for each in (textwrap, random)),
}
"""From Python's own reference manual and library."""


def cuts(text: str) -> list[tuple[str, str]]:
    """The text before a random place inside a word, and the rest of that word."""
    inside = [match.start() for match in re.finditer(r"(?<=[a-zA-Z])[a-zA-Z]", text)]
    places = random.Random(0).sample([at for at in inside if at > CONTEXT], CUTS)
    return [(text[at - CONTEXT : at], _word(text[at : at + 99])) for at in places]


def finished(url: str, cases: list[tuple[str, str]], *, healing: bool) -> int:
    body = {"prompt": [before for before, _ in cases], "max_tokens": 5, "temperature": 0}
    with httpx.Client(trust_env=False, timeout=900) as http:
        reply = http.post(f"{url}/v1/completions", json=body | {"token_healing": healing}).json()
    pairs = zip(reply["choices"], cases, strict=True)
    return sum(_word(choice["text"]) == rest for choice, (_, rest) in pairs)


def _word(text: str) -> str:
    return re.split("[^a-zA-Z]", text)[0]


def measure(_: Results) -> None:
    with start("embedded") as server, server.running():
        for kind, text in TEXTS.items():
            plain, healed = (finished(server.url, cuts(text), healing=on) for on in (False, True))
            print(f"  Words finished, of {CUTS} in {kind}: {plain}, and {healed} with healing")
