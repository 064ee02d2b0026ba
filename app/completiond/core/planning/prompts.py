"""One prompt of a request: tokenized, cut if asked, and fitted into the window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from completiond.core.choices.stops import StopSet
from completiond.core.errors import CompletionError, invalid
from completiond.core.healing.stems import find_stems
from completiond.core.planning.plan import Prompt
from completiond.core.planning.seeds import draw_seed
from completiond.core.planning.truncation import Truncation
from completiond.core.request.completion import CompletionRequest
from completiond.core.request.options import DialectOptions, EngineLimits, RequestSettings
from completiond.core.tokens.infill import Infill, find_cursor
from completiond.core.tokens.tokenizer import Tokenizer, token_offsets

_MOST_SUFFIX_TOKENS = 2**24
"""Over all prompts of a request, since each gets a copy."""
_LARGE_BATCH, _STRIDE, _PIECE = 2**20, 512, 16
"""In characters. From each stride of a large batch's texts, one piece is sampled."""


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
    markers: Infill | None
    """The model's layout, which a client may also write into the prompt itself."""
    warnings: list[str]

    def __post_init__(self) -> None:
        defaults = (
            self.request.max_tokens,
            self.options.max_tokens,
            self.settings.default_max_tokens,
        )
        self._max_tokens = next(value for value in defaults if value is not None)
        self._window = min(self.request.truncation_length or self.limits.window, self.limits.window)
        self._truncation = Truncation.of(self.request, self.limits.window, self._max_tokens)

    def build(self, checkpoint: Callable[[], None]) -> list[Prompt]:
        for number, source in enumerate(self.request.prompt):
            self._refuse_oversized(number, source)
        suffix = []
        if self.infill:
            check_chars("suffix", self.request.suffix or "", self.settings)
            suffix = self.tokenizer.encode_inner(self.request.suffix or "")
            each = min(len(suffix), self.limits.window) if self._truncation else len(suffix)
            if (copied := (each + 2) * len(self.request.prompt)) > _MOST_SUFFIX_TOKENS:
                raise invalid(
                    "suffix",
                    f"is limited to {_MOST_SUFFIX_TOKENS} tokens over all prompts; got {copied}.",
                )
        sources, built = self.request.prompt, {}
        for number in self._longest_first(checkpoint):
            checkpoint()
            built[number] = self._build(number, sources[number], suffix)
        return [built[number] for number in range(len(sources))]

    def _longest_first(self, checkpoint: Callable[[], None]) -> Sequence[int]:
        """The order in which to build the prompts, so that one too long is refused early.

        Characters say little about tokens, so a sample of each text is tokenized.
        """
        sources, tokens = self.request.prompt, []
        if self._truncation or len(sources) == 1 or sum(map(len, sources)) < _LARGE_BATCH:
            return range(len(sources))
        for source in sources:
            checkpoint()
            if isinstance(source, str) and len(source) > _STRIDE:
                sample = "".join(source[at : at + _PIECE] for at in range(0, len(source), _STRIDE))
                tokens.append(len(self.tokenizer.encode(sample)) * len(source) // len(sample))
            else:
                tokens.append(len(source))
        return sorted(range(len(sources)), key=tokens.__getitem__, reverse=True)

    def _refuse_oversized(self, number: int, source: str | list[int]) -> None:
        """What can be told about every prompt before any is tokenized."""
        if isinstance(source, str):
            fewest = len(source) // self.tokenizer.vocabulary.longest
            if fewest > self.limits.window and not self._truncation:
                raise self._too_long(number, fewest, "at least ")
            check_chars("prompt", source, self.settings)

    def healed(self, prompts: list[Prompt], checkpoint: Callable[[], None]) -> list[Prompt]:
        healed = []
        for source, prompt in zip(self.request.prompt, prompts, strict=True):
            checkpoint()
            ids, cursor = prompt.ids, find_cursor(prompt.ids, self.markers)
            if isinstance(source, str) and prompt.max_tokens:
                healing = find_stems(self.tokenizer, ids, prompt.hidden, cursor, self.limits.window)
                prompt = replace(prompt, healing=healing)
            healed.append(prompt)
        return healed

    def with_ban_tails(
        self, prompts: list[Prompt], bans: StopSet, checkpoint: Callable[[], None]
    ) -> list[Prompt]:
        """A ban may begin in the text before the cursor. A character has four tokens at most."""
        table, longest, found = self.tokenizer.vocabulary.bytes, max(map(len, bans.strings)), []
        for prompt in prompts:
            checkpoint()
            ids = prompt.ids[prompt.hidden : find_cursor(prompt.ids, self.markers)][-4 * longest :]
            text = b"".join(table[token] for token in ids).decode(errors="ignore")
            tail, _, _ = bans.scan("", text.casefold()[-longest:], live=False)
            found.append(replace(prompt, ban_tail=tail))
        return found

    def _build(self, number: int, source: str | list[int], suffix: list[int]) -> Prompt:
        encoding = self.tokenizer.encode(source) if isinstance(source, str) else None
        ids: list[int] = source if encoding is None else encoding.ids  # type: ignore[assignment]
        before = self._before(ids, is_text=encoding is not None)
        after = self._after(number, suffix, len(ids), len(before))
        spans = [range(len(ids))]
        if rule := self._truncation:
            table = None if encoding is None else self.tokenizer.vocabulary.bytes
            spans = rule.kept(ids, len(before + after), self.markers, table)
            if spans[0].start:  # A text's own BOS has just gone, so ours takes its place.
                before = self._before(ids[spans[0].start :], is_text=encoding is not None)
                spans = rule.kept(ids, len(before + after), self.markers, table)
        kept = list(chain.from_iterable(ids[span.start : span.stop] for span in spans))
        if rule and (removed := len(ids) - len(kept)):
            which, rest = f"{removed}", f", after the first {spans[0].stop}"
            if spans[0].start or len(spans) == 1:
                side = "first" if spans[0].start else "last"
                which, rest = f"the {side} {removed}" if len(spans) == 1 else which, ""
            self.warnings.append(
                f"`{rule.field}` removed {which} of the {len(ids)} tokens of "
                f"{self._name(number)}{rest}."
            )
        max_tokens = self._fit(number, len(before) + len(kept) + len(after))
        whole = before + kept + after
        check_ids("prompt", whole, self.limits.vocab_size)

        text, offsets, unfinished = "", [], b""
        listed = self.request.echo and self.request.logprobs is not None
        if isinstance(source, list):
            decoded = self.tokenizer.decode(kept, with_offsets=listed)
            text, offsets, unfinished = decoded.text, decoded.offsets, decoded.unfinished
        elif encoding is not None and ids and (len(kept) < len(ids) or listed):
            starts = [*token_offsets(encoding), len(source)]
            for span in spans:
                begin, end = starts[span.start] if span.start else 0, starts[span.stop]
                offsets += [at - begin + len(text) for at in starts[span.start : span.stop]]
                text += source[begin:end]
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

    def _after(self, number: int, suffix: list[int], length: int, before: int) -> list[int]:
        """The ids that it sees after them."""
        if not self.infill:
            return []
        if rule := self._truncation:
            kept = rule.suffix_length(length, len(suffix), before + 2)
            if kept < len(suffix):
                self.warnings.append(
                    f"`{rule.field}` removed the last {len(suffix) - kept} of the {len(suffix)} "
                    f"tokens of `suffix` for {self._name(number)}."
                )
                suffix = suffix[:kept]
        return [self.infill.suffix, *suffix, self.infill.middle]

    def _fit(self, number: int, length: int) -> int:
        """How many tokens this prompt may generate."""
        room, wanted = self._window - length, self._max_tokens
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
        if self._window < self.limits.window:
            return invalid(
                "truncation_length",
                f"of {self._window} leaves no room for {self._name(number)} beside a `max_tokens` "
                f"of {wanted}.",
            )
        advice = "Shorten `prompt`, lower `max_tokens`, or send `truncate_prompt_tokens`."
        if self._truncation:
            advice = "Keep fewer tokens of `prompt`, or lower `max_tokens`."
        # LiteLLM recognises this error by the words "maximum context length is".
        return CompletionError(
            f"This model's maximum context length is {self.limits.window} tokens, but "
            f"{self._name(number)} has {about}{length} tokens and `max_tokens` asks for {wanted} "
            f"more, {about}{length + wanted} in all. {advice} {self.limits.short_window}".rstrip(),
            param="prompt" if length >= self.limits.window else "max_tokens",
            code="context_length_exceeded",
        )
