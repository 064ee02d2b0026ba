"""Where a model's files are. This is quick, so a wrong name is refused before any large import."""

import shutil
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING

from completiond.core.errors import StartupError, first_line
from completiond.service.loading.gguf_source import locate_gguf, names_gguf
from completiond.settings import Settings, read_text

if TYPE_CHECKING:
    from completiond.engines.embedded.gguf.file import GgufFile

_CONFIGS = ("config.json", "params.json")
"""transformers' format, and Mistral's own, which only vLLM reads."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer_config.json", "chat_template.jinja")


@dataclass(frozen=True)
class Repo:
    """A folder, or a repository on the hub."""

    name: str
    revision: str | None = None
    token: str | bool | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def find(self, name: str, *, strict: bool = False) -> Path | None:
        """The file, if there is one. Unless `strict`, a hub that cannot be reached has none."""
        from transformers.utils.hub import cached_file

        path = cached_file(
            self.name,
            name,
            revision=self.revision,
            token=self.token,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=strict,
        )
        return Path(path) if path else None


@dataclass(frozen=True)
class Source:
    model: Repo
    """On the hub, its revision is a commit, so that all files come from the same one."""
    tokenizer: Repo
    config: Path
    """An adapter's, if the setting `model` names one."""
    chat_template: str | None
    """The operator's own."""
    gguf: "GgufFile | None" = None
    """If the weights are in one, `model` is a temporary folder with what its header describes."""


def locate_model(settings: Settings) -> Source:
    template = read_text(settings.chat_template) if settings.chat_template else None
    options = settings.engine_options()
    token = options.get("hf_token")
    revision, tokenizer_revision = (
        str(options[name]) if name in options else None
        for name in ("revision", "tokenizer_revision")
    )
    own = Repo(options["tokenizer"], tokenizer_revision, token) if "tokenizer" in options else None
    if names_gguf(settings.model):
        return _from_gguf(locate_gguf(settings.model, revision, token), own, template)
    model = Repo(settings.model, revision, token)
    config_repo = Repo(options.get("hf_config_path", model.name), revision, token)
    config = _locate(config_repo, (*_CONFIGS, ADAPTER_CONFIG), "model")
    if model.is_folder and _has_only_an_adapter(Path(model.name)):
        config = Path(model.name, ADAPTER_CONFIG)
    if model.is_folder:
        commit = None
        if config.name != ADAPTER_CONFIG:
            _refuse_pointers(Path(model.name))
    elif "hf_config_path" in options:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            model.name, revision=revision, token=token, allow_patterns="*.json"
        )
        commit = Path(folder).name
    else:
        commit = config.parent.name  # In the hub's cache, a folder is named after its commit.
    tokenizer = own or Repo(model.name, tokenizer_revision or commit, token)
    return Source(Repo(model.name, commit, token), tokenizer, config, template)


def _from_gguf(path: Path, tokenizer: Repo | None, template: str | None) -> Source:
    from completiond.engines.embedded.gguf.file import GgufFile

    _refuse_pointer(path)
    file = GgufFile(path)
    from completiond.engines.embedded.gguf.description import describe

    folder = Path(mkdtemp(prefix="completiond-gguf-"))
    weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
    own = Repo(str(describe(file, folder, uses_tokenizer=not tokenizer)))
    return Source(Repo(str(folder)), tokenizer or own, folder / "config.json", template, file)


def locate_adapter(repo: Repo) -> Path:
    """The folder that holds its files, which are downloaded if need be."""
    folder = _locate(repo, [ADAPTER_CONFIG], "adapter").parent
    if not repo.is_folder:
        _locate(Repo(repo.name, folder.name, repo.token), [ADAPTER_WEIGHTS], "adapter")
        for name in TOKENIZER_FILES:
            Repo(repo.name, folder.name, repo.token).find(name)
    return folder


def _has_only_an_adapter(folder: Path) -> bool:
    """Some trainers save the base model's config.json beside an adapter."""
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return weights == [folder / ADAPTER_WEIGHTS]


def _locate(repo: Repo, names: Sequence[str], kind: str) -> Path:
    """The first of these files that it has."""
    from huggingface_hub import errors, hf_hub_download

    if repo.is_folder:
        if config := next(filter(Path.is_file, (Path(repo.name, n) for n in names)), None):
            return config
        problem = f"The folder {repo.name} has no {names[0]}, so it holds no {kind}."
        if kind == "model" and (file := min(Path(repo.name).glob("*.gguf"), default=None)):
            problem = f"The folder {repo.name} has no {names[0]}. Name a file in it, as in {file}."
        raise StartupError(problem)
    problem = f"has no {names[0]}, so it is not in the format of transformers or PEFT"
    if kind == "model":
        problem += f". If it has GGUF files, name one as in {repo.name}:Q4_K_M"
    for name in names:
        try:
            return Path(hf_hub_download(repo.name, name, revision=repo.revision, token=repo.token))
        except errors.RemoteEntryNotFoundError:
            continue
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {repo.revision}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = (
                "is not a folder, and was not found on Hugging Face. A private one needs HF_TOKEN"
            )
        except OSError as error:
            cause = first_line(error.__cause__ or error).rstrip(".")
            problem = f"is not a folder or in the cache, and could not be downloaded: {cause}"
            continue  # The cache may hold the other format.
        break
    raise StartupError(f"The {kind} {repo.name} {problem}.")


def _refuse_pointers(folder: Path) -> None:
    """Only among the files that are read, since a clone may have fetched just those."""
    needed = [path for path in folder.glob("*.safetensors") if path.name != ADAPTER_WEIGHTS]
    needed = needed or [*folder.glob("pytorch_model*.bin")]
    # Mistral's repositories hold their weights twice, and one copy is enough.
    needed = [path for path in needed if "consolidated" not in path.name] or needed
    for path in [*needed, *folder.glob("tokenizer.json")]:
        _refuse_pointer(path)


def _refuse_pointer(path: Path) -> None:
    if path.is_file() and path.stat().st_size < 1024 and is_lfs_pointer(path.read_bytes()):
        raise StartupError(
            f"{path} is only a Git LFS pointer. Run `git lfs pull` in {path.parent}."
        )


def is_lfs_pointer(data: bytes) -> bool:
    return data.startswith(b"version https://git-lfs")
