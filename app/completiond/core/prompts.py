"""One prompt of a request: tokenized, cut if asked, and fitted into the window."""

from collections.abc import Callable
from dataclasses import dataclass

from completiond.core.errors import CompletionError, invalid
from completiond.core.infill import Infill
from completiond.core.options import DialectOptions, EngineLimits, RequestSettings
from completiond.core.plan import Prompt
from completiond.core.request import CompletionRequest
from completiond.core.seeds import draw_seed
from completiond.core.tokenizer import Tokenizer, token_offsets

_MOST_SUFFIX_TOKENS = 2**24
"""Over all prompts of a request, since each gets a copy."""


def check_ids(field: str, ids: list[int], size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < size:
            raise invalid(field, f"should hold token ids from 0 to {size - 1}; got {token}.")


def check_chars(field: str, text: str | list[int], settings: RequestSettings) -> None:
    if len(text) > settings.max_prompt_chars:
        unit = "characters" if isinstance(text, str) else "ids"
        raise invalid(
            field, f"should have at most {settings.max_prompt_chars} {unit}; got {len(text)}."
        )


@dataclass
class PromptBuilder:
    request: CompletionRequest
    options: DialectOptions
    settings: RequestSettings
    limits: EngineLimits
    tokenizer: Tokenizer
    infill: Infill | None
    """The layout, if this request fills in a middle."""
    warnings: list[str]

    def __post_init__(self) -> None:
        defaults = (
            self.request.max_tokens,
            self.options.max_tokens,
            self.settings.default_max_tokens,
        )
        self._max_tokens = next(value for value in defaults if value is not None)

    def build(self, checkpoint: Callable[[], None]) -> list[Prompt]:
        for number, source in enumerate(self.request.prompt):
            self._refuse_oversized(number, source)
        after = []
        if self.infill:
            suffix = self.request.suffix or ""
            check_chars("suffix", suffix, self.settings)
            after = [self.infill.suffix, *self.tokenizer.encode_inner(suffix), self.infill.middle]
            if (copied := len(after) * len(self.request.prompt)) > _MOST_SUFFIX_TOKENS:
                raise invalid(
                    "suffix",
                    f"is limited to {_MOST_SUFFIX_TOKENS} tokens over all prompts; got {copied}.",
                )
        # The longest goes first: if any is too long, it is likeliest to be that one.
        sources, built = self.request.prompt, {}
        longest = max(range(len(sources)), key=lambda number: len(sources[number]))
        for number in sorted(range(len(sources)), key=lambda number: number != longest):
            checkpoint()
            built[number] = self._build(number, sources[number], after)
        return [built[number] for number in range(len(sources))]

    def _refuse_oversized(self, number: int, source: str | list[int]) -> None:
        """What can be told about every prompt before any is tokenized."""
        if isinstance(source, str):
            fewest = len(source) // self.tokenizer.vocabulary.longest
            if fewest > self.limits.window and self.request.truncate_prompt_tokens is None:
                raise self._too_long(number, fewest, "at least ")
            check_chars("prompt", source, self.settings)

    def _build(self, number: int, source: str | list[int], after: list[int]) -> Prompt:
        encoding = self.tokenizer.encode(source) if isinstance(source, str) else None
        ids: list[int] = source if encoding is None else encoding.ids  # type: ignore[assignment]
        before = self._before(ids, is_text=encoding is not None)
        if cut := self._cut(len(ids), added=len(before) + len(after)):
            # A text's own BOS has just gone, so ours takes its place.
            before = self._before(ids[cut:], is_text=encoding is not None)
            cut = self._cut(len(ids), added=len(before) + len(after)) or cut
            self.warnings.append(
                f"`truncate_prompt_tokens` removed the first {cut} of the {len(ids)} tokens of "
                f"{self._name(number)}."
            )
        max_tokens = self._fit(number, len(before) + len(ids) - cut + len(after))
        whole = before + ids[cut:] + after
        check_ids("prompt", whole, self.limits.vocab_size)

        text, offsets, unfinished = "", [], b""
        listed = self.request.echo and self.request.logprobs is not None
        if isinstance(source, list):
            decoded = self.tokenizer.decode(ids[cut:], with_offsets=listed)
            text, offsets, unfinished = decoded.text, decoded.offsets, decoded.unfinished
        elif encoding is not None and ids and (cut or listed):
            starts = token_offsets(encoding)[cut:]
            text, offsets = source[starts[0] :], [start - starts[0] for start in starts]
        else:
            text = source

        seed: int | None = self.request.seed
        if seed == -1:
            seed = draw_seed() if self.settings.draw_seeds else None
        return Prompt(whole, len(before), text, offsets, unfinished, max_tokens, seed)

    def _before(self, ids: list[int], *, is_text: bool) -> list[int]:
        """The ids that the model sees ahead of the client's own."""
        wants_bos = self.request.add_special_tokens and (is_text or self.options.bos_before_ids)
        if self.infill:
            return [*(self.tokenizer.bos if wants_bos else ()), self.infill.prefix]
        if ids:
            return self.tokenizer.missing_bos(ids) if wants_bos else []
        if not self.tokenizer.document_start:
            raise invalid("prompt", "is empty, and this model has no token to start from.")
        return self.tokenizer.document_start

    def _cut(self, length: int, *, added: int) -> int:
        """How many leading tokens `truncate_prompt_tokens` removes."""
        keep = self.request.truncate_prompt_tokens
        if keep == -1:
            keep = self.limits.window - added - abs(self._max_tokens)
        return length - keep if keep is not None and 0 < keep < length else 0

    def _fit(self, number: int, length: int) -> int:
        """How many tokens this prompt may generate."""
        room, wanted = self.limits.window - length, self._max_tokens
        if room < 0:
            raise self._too_long(number, length)
        if (total := self.options.max_length) is not None:
            least = length + max(self.request.min_tokens, 1)
            most = self.limits.window if wanted == -1 else total
            if not least <= total <= most:
                raise invalid(
                    "max_length",
                    f"should be from {least} to {self.limits.window} for the {length} tokens of "
                    f"{self._name(number)}; got {total}.",
                )
            wanted = total - length if wanted == -1 else min(wanted, total - length)
        if wanted == -1:
            wanted = room
        elif wanted > room:
            if not self.settings.clamp_max_tokens:
                raise self._too_long(number, length, wanted=wanted)
            self.warnings.append(
                f"`max_tokens` was lowered from {wanted} to {room} for {self._name(number)}."
            )
            wanted = room
        if self.request.min_tokens > wanted:
            raise invalid(
                "min_tokens",
                f"should be at most `max_tokens`, {wanted}; got {self.request.min_tokens}.",
            )
        return wanted

    def _name(self, number: int) -> str:
        return f"prompt {number}" if len(self.request.prompt) > 1 else "the prompt"

    def _too_long(
        self, number: int, length: int, about: str = "", wanted: int | None = None
    ) -> CompletionError:
        wanted = max(self._max_tokens, 0) if wanted is None else wanted
        advice = "Shorten `prompt`, lower `max_tokens`, or send `truncate_prompt_tokens`."
        if self.request.truncate_prompt_tokens is not None:
            advice = "Keep fewer tokens of `prompt`, or lower `max_tokens`."
        # LiteLLM recognises this error by the words "maximum context length is".
        return CompletionError(
            f"This model's maximum context length is {self.limits.window} tokens, but "
            f"{self._name(number)} has {about}{length} tokens and `max_tokens` asks for {wanted} "
            f"more, {about}{length + wanted} in all. {advice}",
            param="prompt" if length >= self.limits.window else "max_tokens",
            code="context_length_exceeded",
        )
