"""The chat template and the EOS that trainers save beside an adapter."""

import json
from contextlib import suppress

from completiond.service.loading.source import TOKENIZER_FILES, Source


def own_settings(files: dict[str, bytes]) -> dict[str, object]:
    """The chat template and the EOS that these files of a tokenizer name."""
    found: dict[str, object] = {}
    with suppress(ValueError, AttributeError):
        config = json.loads(files.get("tokenizer_config.json", b"{}"))
        eos = config.get("eos_token")
        found["EOS"] = eos.get("content") if isinstance(eos, dict) else eos
        found["chat template"] = config.get("chat_template")
    if template := files.get("chat_template.jinja"):
        found["chat template"] = template.decode(errors="replace")
    return {name: value for name, value in found.items() if value}


def base_settings(source: Source) -> dict[str, object]:
    paths = {name: source.tokenizer.find(name) for name in TOKENIZER_FILES}
    found = own_settings({name: path.read_bytes() for name, path in paths.items() if path})
    return found | ({"chat template": source.chat_template} if source.chat_template else {})
