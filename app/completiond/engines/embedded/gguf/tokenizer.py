"""The tokenizer that a header's keys describe, which splits text as llama.cpp does."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

from gguf import TokenType
from pydantic import Field
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from completiond.core.errors import StartupError, shown
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.engines.embedded.gguf.keys import Keys

_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<\uff5cend▁of▁sentence\uff5c>", "[EOS]"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|eot|>", "<EOT>", "▁<EOT>", "[EOT]"),
)
"""A file names one EOS, and like llama.cpp we know the others by their spelling."""
_LIKE_LLAMA_3 = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"),
    *("jina-v5-nano", "tekken"),
)
"""These pre-tokenizers imply a BOS, and that a word in the vocabulary is always one token."""
_SPLITS = GGUF_PRE_TOKENIZER_SPLITS | {"pixtral": GGUF_PRE_TOKENIZER_SPLITS["tekken"]}
_SPLITS_DIGITS = ("smollm", "starcoder", "refact", "command-r")
_HARMLESS = (
    *("ggml.*_token_id", "ggml.token_type_count", "huggingface.json"),
    # A reply's spaces are never tidied, with any kind of model.
    "ggml.clean_spaces",
    # Only a BOS is ever added to a prompt, with any kind of model.
    "ggml.add_*_token",
    # Converters write each of these for both kinds of vocabulary, and only one kind uses it.
    *("ggml.pre", "ggml.merges", "ggml.scores", "ggml.add_space_prefix"),
)
_NEVER_SET = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")
_INSTEAD = "Name the original model's tokenizer with --engine-arg tokenizer=NAME"


class FileTokenizer:
    """Its special tokens can be read from any file, even one for which `build` fails."""

    def __init__(self, file: GgufFile, size: int) -> None:
        """`size` is the number of tokens that have an embedding."""
        self._file, self._keys = file, Keys(file, "tokenizer")
        self._kind = self._keys.read("ggml.model", str)
        tokens = self._keys.read("ggml.tokens", list[str])
        types = self._per_token("ggml.token_type", TokenType, [TokenType.NORMAL] * len(tokens))
        # Ollama lists a token for images that has no embedding.
        if TokenType.NORMAL in types[size:]:
            raise StartupError(f"{file.path} has {len(tokens)} tokens, and weights for {size}.")
        self._tokens: list[str] = tokens[:size]
        self._types = dict(zip(self._tokens, types, strict=False))
        self._ids = {token: number for number, token in enumerate(self._tokens) if token}
        family = file.metadata["general.architecture"]
        self._is_gemma = family == "gemma3" and "<start_of_turn>" in self._ids
        self._id_type = Annotated[int, Field(ge=0, lt=len(self._tokens))]
        is_sentencepiece = self._kind == "llama"
        self.bos = self._keys.read(
            "ggml.bos_token_id", self._id_type, 1 if is_sentencepiece else None
        )
        self._eos = self._keys.read(
            "ggml.eos_token_id", self._id_type, 2 if is_sentencepiece else None
        )
        self.ends = self._ends()

    def build(self) -> Any:
        keys = self._keys
        if len(self._ids) < len(spelt := [token for token in self._tokens if token]):
            ((twice, _),) = Counter(spelt).most_common(1)
            raise StartupError(f"{self._file.path} has the token {shown(twice)} twice. {_INSTEAD}.")
        if self._kind not in ("llama", "gpt2"):
            raise keys.refusal("ggml.model", f"That kind is not known here. {_INSTEAD}")
        split = keys.read("ggml.pre", str, "default")
        backend = self._sentencepiece() if self._kind == "llama" else self._byte_level(split)
        added = self._added_tokens()
        backend.add_tokens(list(added.values()))
        if keys.read("ggml.add_bos_token", bool, self._kind == "llama" or split in _LIKE_LLAMA_3):
            bos = keys.read("ggml.bos_token_id", self._id_type) if self.bos is None else self.bos
            start = {"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]}
            backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
        roles = {
            "bos_token": self.bos,
            "eos_token": self._eos,
            "unk_token": keys.read("ggml.unknown_token_id", int, None),
            "pad_token": keys.read("ggml.padding_token_id", int, None),
        }
        # transformers makes a special token of any that has a role, be it a comma.
        named = {role: added[n] for role, n in roles.items() if n in added and added[n].special}
        templates = self._chat_templates()
        for name in _NEVER_SET:
            keys.expect(f"ggml.{name}", False, _INSTEAD)
        keys.skip(*_HARMLESS)
        keys.refuse_unread(_INSTEAD)
        tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=backend, chat_template=templates, **named
        )
        if moved := tokenizer.get_vocab().items() ^ self._ids.items():
            token = shown(min(moved)[0])
            raise StartupError(f"{token} would not have its id in {self._file.path}. {_INSTEAD}.")
        return tokenizer

    def _per_token(self, name: str, kind: Any, default: list[Any]) -> list[Any]:
        whole = Annotated[list[kind], Field(min_length=len(default))]
        values: list[Any] = self._keys.read(name, whole, default)
        return values

    def _ends(self) -> list[int]:
        ids = list[Annotated[int, Field(ge=0, lt=len(self._tokens))]]
        ends = [self._eos, *self._keys.read("ggml.eos_token_ids", ids, [])]
        ends += [
            self._keys.read(f"ggml.{end}_token_id", self._id_type, None) for end in ("eot", "eom")
        ]
        ends += map(self._ids.get, _ENDS)
        # In Qwen's and Gemma's vocabularies this is the HTML tag.
        if self._types.get("</s>") != TokenType.NORMAL and not self._is_gemma:
            ends.append(self._ids.get("</s>"))
        return [token for token in dict.fromkeys(ends) if token is not None]

    def _added_tokens(self) -> dict[int, AddedToken]:
        """Those that are found in a text before it is split."""
        name = str(self._file.metadata.get("general.name"))
        is_phi_3, added = re.search("phi-?3", name, re.IGNORECASE), {}
        for token, number in self._ids.items():
            kind = self._types[token]
            # Older converters gave the type of a word to some tokens that start or end a text.
            is_border = token.startswith(("<", "[")) and number in (self.bos, *self.ends)
            special = is_border or kind in (TokenType.CONTROL, TokenType.UNKNOWN)
            if special or kind == TokenType.USER_DEFINED:
                # Phi-3's take in the white space after them, which no key says.
                strips = bool(is_phi_3) and token not in ("<unk>", "<s>", "<|endoftext|>")
                added[number] = AddedToken(token, special=special, normalized=False, rstrip=strips)
        return added

    def _sentencepiece(self) -> Tokenizer:
        scores = self._per_token("ggml.scores", float, [0.0] * len(self._tokens))
        scored = {token: scores[number] for token, number in self._ids.items()}
        if len(set(scores)) == 1:
            # A tokenizer.json gave the converter no scores. SentencePiece numbers its pieces in the
            # order of their merges, except that it joins spaces last.
            scored = {t: -n if t.strip("▁") else -len(scores) for t, n in self._ids.items()}
        unknown = (token for token, kind in self._types.items() if kind == TokenType.UNKNOWN)
        merges = generate_merges(self._ids, scored)
        backend = Tokenizer(
            models.BPE(self._ids, merges, unk_token=next(unknown, None), byte_fallback=True)
        )
        spelling: list[Any] = [normalizers.Replace(" ", "▁")]
        reading: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        # Ollama leaves this key out, and Gemma's own tokenizer adds no space.
        if self._keys.read("ggml.add_space_prefix", bool, not self._is_gemma):
            spelling.append(normalizers.Prepend("▁"))
            reading.append(decoders.Strip(" ", left=1))
            # With either, llama.cpp puts a space after each special token too.
            self._keys.read("ggml.metaspace.prepend_scheme", Literal["first", "always"], None)
        else:
            self._keys.skip("ggml.metaspace.prepend_scheme")
        backend.normalizer = normalizers.Sequence(spelling)
        backend.decoder = decoders.Sequence(reading)
        return backend

    def _byte_level(self, split: str) -> Tokenizer:
        steps: list[Any] = []
        if pattern := _SPLITS.get(split):
            steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
        elif split in _SPLITS_DIGITS:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        elif split != "gpt-2":
            raise StartupError(
                f"{self._file.path} splits text by the rule {shown(split)}, which is not known "
                f"here. {_INSTEAD}."
            )
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
        merges = [merge.partition(" ")[::2] for merge in self._keys.read("ggml.merges", list[str])]
        if not all(part in self._ids for pair in merges for part in (*pair, "".join(pair))):
            raise self._keys.refusal("ggml.merges", f"It names tokens that it lacks. {_INSTEAD}")
        backend = Tokenizer(models.BPE(self._ids, merges, ignore_merges=split in _LIKE_LLAMA_3))
        if self._keys.read("ggml.normalizer.nfc", bool, False):
            backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoders.ByteLevel()
        return backend

    def _chat_templates(self) -> str | dict[str, str] | None:
        default: str | None = self._keys.read("chat_template", str, None)
        for_tools = self._keys.read("chat_template.tool_use", str, None)
        self._keys.skip("chat_templates", "chat_template.*")
        return {"default": default, "tool_use": for_tools} if default and for_tools else default
