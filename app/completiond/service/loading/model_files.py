"""What the server itself needs of a model: tokenizer, end tokens, chat template and revision."""

import json
from dataclasses import dataclass
from hashlib import sha256
from inspect import signature
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from completiond.core.errors import StartupError, first_line, invalid, shown
from completiond.core.tokens.infill import Infill, find_infill
from completiond.core.tokens.tokenizer import Tokenizer
from completiond.service.loading.revision import Revision
from completiond.service.loading.source import Repo, Source
from completiond.settings import Settings


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: Tokenizer
    revision: Revision
    tokenizer_digest: str
    """Of the tokenizer, end tokens and chat templates, which need not be the model's own."""
    infill: Infill | None
    chat_template: str | None
    reference: Any
    """transformers' tokenizer, for its special tokens."""
    tool_template: str | None = None
    """Some models have a second template for conversations with tools."""

    def template_for(self, *, with_tools: bool) -> str | None:
        return self.tool_template if with_tools and self.tool_template else self.chat_template

    def chat_variables(self, given: dict[str, Any]) -> dict[str, Any]:
        # transformers would take these for its own arguments.
        taken = signature(self.reference.apply_chat_template).parameters
        for name in ("messages", "conversations", *taken):
            if name in given:
                raise invalid("chat_template_kwargs", f"cannot set {shown(name)}.")
        return {**self.reference.special_tokens_map, **given}

    def render_chat(self, arguments: dict[str, Any]) -> str:
        """`arguments` are those of `render_jinja_template`, with a template that is trusted."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if not arguments["chat_template"]:
            raise invalid(
                "messages",
                "needs a chat template, and this model has none. Send a `prompt` to "
                "/v1/completions, or set `chat_template` on the server.",
            )
        try:
            rendered: Any = render_jinja_template(**arguments)
            text: str = rendered[0][0]
            text.encode()  # A variable may hold a lone surrogate.
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise invalid(
                "messages", f"does not fit the chat template: {first_line(error)}"
            ) from None
        return text


def load_model_files(
    settings: Settings, source: Source, generation: dict[str, Any] | None = None
) -> ModelFiles:
    """`generation` is the generation config as the engine read it, if the engine has its own."""
    revision = Revision(source)
    reference = _load_tokenizer(source.tokenizer, settings.engine_args.get("trust_remote_code"))
    eos = (_generation_config(source) if generation is None else generation).get("eos_token_id")
    eos_ids = [reference.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
    tokenizer = Tokenizer(
        reference.backend_tokenizer,
        eos_ids=[token for token in eos_ids if token is not None and token >= 0],
        bos_id=reference.bos_token_id,
    )
    if source.chat_template:
        _check_syntax(reference, source.chat_template)
    own = reference.chat_template
    template = source.chat_template or (own.get("default") if isinstance(own, dict) else own)
    infill = find_infill(tokenizer, settings.fim_tokens)
    for_tools = own.get("tool_use") if isinstance(own, dict) and not source.chat_template else None
    added = [tokenizer.bos, sorted(tokenizer.eos_ids), reference.special_tokens_map]
    described = reference.backend_tokenizer.to_str() + json.dumps([*added, template, for_tools])
    digest = sha256(described.encode()).hexdigest()
    return ModelFiles(tokenizer, revision, digest, infill, template, reference, for_tools)


def _load_tokenizer(repo: Repo, trust_remote_code: bool | None) -> Any:
    """transformers' tokenizer, on the `tokenizers` library: no other kind gives offsets."""
    from transformers import AutoTokenizer

    tekken = repo.find("tekken.json")
    if tekken and not repo.find("tokenizer.json"):
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        converted: Any = convert_tekken_tokenizer(str(tekken))
        converted.add_bos_token = True  # Mistral's own encoder adds it, and the converter does not.
        return converted
    # Some of Mistral's tokenizer.json files split text by another pattern than its tekken.json.
    mistral = {"fix_mistral_regex": True} if tekken else {}
    try:
        reference: Any = AutoTokenizer.from_pretrained(
            repo.name,
            revision=repo.revision,
            token=repo.token,
            trust_remote_code=bool(trust_remote_code),
            **mistral,
        )
    except (ValueError, OSError) as error:
        if repo.find("tokenizer.json"):
            raise
        raise _no_tokenizer(repo) from error
    if not hasattr(reference, "backend_tokenizer") or len(reference) < 16:
        raise _no_tokenizer(repo)
    return reference


def _no_tokenizer(repo: Repo) -> StartupError:
    return StartupError(
        f"{repo.name} has no tokenizer.json or tekken.json. completiond needs one for the bytes "
        "and offsets of tokens, which a tokenizer written in Python does not give. Name a model or "
        "folder that has this tokenizer as tokenizer.json with --engine-arg tokenizer=NAME."
    )


def _generation_config(source: Source) -> dict[str, Any]:
    from transformers import GenerationConfig

    file = source.model.find("generation_config.json", strict=True) or source.config
    # This also looks in `text_config`, where a multimodal model may have its only EOS.
    config: dict[str, Any] = vars(GenerationConfig.from_model_config(json.loads(file.read_bytes())))
    return config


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
