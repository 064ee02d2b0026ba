"""Find the GGUF file that the setting `model` names: a path, or a hub name and a quantization."""

import re
from pathlib import Path

from completiond.core.errors import StartupError, first_line

_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):(\w+)", re.ASCII)


def names_gguf(model: str) -> bool:
    path = Path(model)
    if path.is_dir():
        return False
    return path.is_file() or path.suffix.lower() == ".gguf" or bool(_ON_HUB.fullmatch(model))


def locate_gguf(model: str, revision: str | None, token: str | bool | None) -> Path:
    if Path(model).is_file():
        return Path(model)
    if not (match := _ON_HUB.fullmatch(model)):
        raise StartupError(
            f"There is no file {model}. One on Hugging Face is named as OWNER/REPOSITORY:Q4_K_M."
        )
    from huggingface_hub import errors, snapshot_download

    repo, quantization = match.groups()
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in quantization)
    pattern = f"*[-._]{any_case}.gguf"
    try:
        folder = snapshot_download(
            repo, revision=revision, token=token, allow_patterns=pattern, ignore_patterns="*mmproj*"
        )
    except (OSError, errors.HFValidationError) as error:
        raise StartupError(f"{model} could not be downloaded: {first_line(error)}") from None
    found = [path for path in Path(folder).rglob(pattern) if "mmproj" not in path.name]
    if len(found) != 1:
        names = ", ".join(sorted(path.name for path in found)) or "none"
        raise StartupError(
            f"{repo} should have one file whose name ends in {quantization}.gguf, and has {names}."
        )
    return found[0]
