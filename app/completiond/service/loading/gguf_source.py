"""Find the GGUF file that the setting `model` names: a path, or a hub name and a quantization."""

import re
from pathlib import Path

from completiond.core.errors import StartupError, first_line

_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):(\w[\w./-]*)", re.ASCII)
_VARIANT = "(?:UD|i1|imat)"
"""Publishers put these before the name of a quantization, for their own ways to make it."""
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)|(?<=\.gguf)[.-](part|split).*", re.IGNORECASE)
_MAX_LISTED = 40
_LIST_SECONDS = 30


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
    from huggingface_hub import errors, hf_hub_download

    repo, ending = match.groups()
    try:
        name = _choose(*_list_files(repo, revision, token), ending)
        return Path(hf_hub_download(repo, name, revision=revision, token=token))
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "was not found on Hugging Face. A private one needs HF_TOKEN"
    except OSError as error:
        problem = f"could not be downloaded: {first_line(error.__cause__ or error).rstrip('.')}"
    raise StartupError(f"The model {repo} {problem}.")


def _list_files(repo: str, revision: str | None, token: str | bool | None) -> tuple[str, list[str]]:
    """Where they were found, and their names. The cache stands in for a hub that is down."""
    from huggingface_hub import HfApi, snapshot_download

    try:
        files = (
            HfApi(token=token).model_info(repo, revision=revision, timeout=_LIST_SECONDS).siblings
        )
    except Exception as error:  # Which library's errors these are depends on the client's version.
        try:
            folder = Path(
                snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
            )
        except OSError:
            raise error if isinstance(error, OSError) else OSError(first_line(error)) from None
        place = f"{repo} could not be listed ({first_line(error)}), and its cached copy"
        return place, [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    return repo, [file.rfilename for file in files or []]


def _choose(place: str, names: list[str], ending: str) -> str:
    """The file that `ending` names best. It may be a quantization, or more of a file's name."""
    names = sorted(name for name in names if "mmproj" not in name.lower())
    whole = {name: _PART.sub("", name) for name in names}
    end = re.escape(re.sub(r"(?i)\.gguf$", "", ending)) + r"\.gguf"

    def matching(pattern: str) -> list[str]:
        return [name for name in names if re.fullmatch(pattern, whole[name], re.IGNORECASE)]

    found = matching(end) or matching(f".*[-._/]{end}")
    variants = matching(f".*[-._/]{_VARIANT}[-._]{end}")
    found = [name for name in found if name not in variants] or found
    if not found:
        models = dict.fromkeys(whole[name] for name in matching(r".*\.gguf"))
        has = ", ".join([*models][:_MAX_LISTED]) or "no GGUF file"
        raise StartupError(f"{place} has no file whose name ends in {ending}. It has {has}.")
    if not (single := [name for name in found if name == whole[name]]):
        raise StartupError(
            f"{place} has {ending} only in parts, such as {found[0]}. Download them, join them as "
            "its page says or with `llama-gguf-split --merge`, and name the result."
        )
    if len(single) > 1:
        raise StartupError(
            f"{place} has several files whose names end in {ending}: {', '.join(single)}. Put the "
            "whole name of one after the colon."
        )
    return single[0]
