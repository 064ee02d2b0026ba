"""What the server itself needs of a model: tokenizer, end tokens, chat template and revision."""

import json
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError, TemplateSyntaxError

from completiond.core.errors import StartupError, first_line, invalid
from completiond.core.infill import Infill, find_infill
from completiond.core.tokenizer import Tokenizer
from completiond.settings import Settings, read_text


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: Tokenizer
    revision: str
    """The hub's commit, or a folder's digest."""
    infill: Infill | None
    chat_template: str | None
    reference: Any
    """transformers' tokenizer, for its special tokens and its template rendering."""

    def render_chat(self, messages: list[dict[str, str]]) -> str:
        if not self.chat_template:
            raise invalid(
                "messages",
                "needs a chat template, and this model has none. Send a `prompt` to "
                "/v1/completions, or set `chat_template` on the server.",
            )
        try:
            text: str = self.reference.apply_chat_template(
                messages,
                chat_template=self.chat_template,
                tokenize=False,
                add_generation_prompt=True,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise invalid(
                "messages", f"does not fit the chat template: {first_line(error)}"
            ) from None
        return text


class Source(NamedTuple):
    """What is quick to find, and quick to refuse."""

    config: Path
    commit: str | None
    """Of a model from the hub. With it known, the hub need not be asked again for each file."""
    chat_template: str | None
    """The operator's own."""


def locate_model(settings: Settings) -> Source:
    template = read_text(settings.chat_template) if settings.chat_template else None
    options = settings.engine_options()
    config = _locate(settings.model, str(options["revision"]) if "revision" in options else None)
    return Source(config, None if Path(settings.model).is_dir() else config.parent.name, template)


def load_model_files(settings: Settings, source: Source) -> ModelFiles:
    options = settings.engine_options()
    config, revision, template = source

    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    reference: Any = AutoTokenizer.from_pretrained(
        options.get("tokenizer", settings.model),
        revision=options.get("tokenizer_revision", None if "tokenizer" in options else revision),
        trust_remote_code=bool(options.get("trust_remote_code")),
    )
    if not hasattr(reference, "backend_tokenizer") or len(reference) < 16:
        raise StartupError(f"{settings.model} has no tokenizer.json, which completiond needs.")
    generation = cached_file(
        settings.model,
        "generation_config.json",
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
    )
    eos = json.loads(Path(generation or config).read_bytes()).get("eos_token_id")
    eos_ids = [reference.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
    tokenizer = Tokenizer(
        reference.backend_tokenizer,
        eos_ids=[token for token in eos_ids if token is not None and token >= 0],
        bos_id=reference.bos_token_id,
    )
    if template:
        _check_syntax(reference, template)
    own = reference.chat_template
    template = template or (own.get("default") if isinstance(own, dict) else own)
    infill = find_infill(tokenizer, settings.fim_tokens)
    return ModelFiles(tokenizer, revision or _digest(config.parent), infill, template, reference)


def _check_syntax(reference: Any, template: str) -> None:
    """By using it, since transformers adds tags of its own to Jinja."""
    try:
        reference.apply_chat_template(
            [{"role": "user", "content": ""}], chat_template=template, tokenize=False
        )
    except TemplateSyntaxError as error:
        raise StartupError(f"`chat_template`, line {error.lineno}: {first_line(error)}") from None
    except (TemplateError, TypeError, ValueError):
        pass  # It may refuse this conversation.


def _locate(model: str, revision: str | None) -> Path:
    """The model's config.json. In the hub's cache, its folder is named after the revision."""
    from huggingface_hub import errors, hf_hub_download

    if Path(model).is_dir():
        if not (config := Path(model, "config.json")).is_file():
            raise StartupError(f"The folder {model} has no config.json, so it is not a model.")
        return config
    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is not a folder, and was not found on Hugging Face. A private one needs HF_TOKEN"
    except errors.RemoteEntryNotFoundError:
        problem = "has no config.json, so it is not a transformers model"
    except OSError as error:
        cause = first_line(error.__cause__ or error).rstrip(".")
        problem = f"is not a folder or in the cache, and could not be downloaded: {cause}"
    raise StartupError(f"The model {model} {problem}.")


def _digest(folder: Path) -> str:
    """A folder's revision, from a sample of each file. Copies agree; retrained models differ."""
    digest = sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".json", ".safetensors", ".bin"):
            size = path.stat().st_size
            with path.open("rb") as file:
                for at in range(0, size, max(size // 64, 2**14)):
                    file.seek(at)
                    digest.update(file.read(2**14))
    return digest.hexdigest()
