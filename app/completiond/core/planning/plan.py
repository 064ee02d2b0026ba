"""A validated request. Only this reaches an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from completiond.core.choices.repetition import RepetitionDetection
from completiond.core.choices.stops import StopSet
from completiond.core.healing.stems import Healing
from completiond.core.request.completion import StreamOptions
from completiond.core.request.constraint import Constraint
from completiond.core.request.options import NamedIds

_ID_BYTES, _ENTRY_BYTES, _RANKED_BYTES = 7, 30, 75
"""In JSON: an id, a token with its logprob, and one with its rank as well."""


class Dry(NamedTuple):
    """A penalty on the token that would extend a repeat, which grows with the repeat's length."""

    multiplier: float
    base: float
    allowed_length: int
    range: int
    """How many of the last tokens are searched. 0 is all."""
    breakers: Sequence[int]
    """These tokens are never penalised. Without `breaker_texts`, they also end a repeat."""
    breaker_texts: Sequence[bytes] = ()
    """If any breaker could span tokens, all of them. No repeat holds the token where one ends."""
    token_bytes: bytes = b""
    """With those, the packed vocabulary, which a worker has no other way to know."""


class Xtc(NamedTuple):
    """With this probability, drop each token above the threshold but the least likely of them."""

    probability: float
    threshold: float
    kept: Sequence[int]
    """EOS and the tokens with a line break, which are never dropped."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How an engine picks tokens. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the sequence. EOS is among them unless `ignore_eos`."""
    ignore_eos: bool = False
    constraint: Constraint | None = None
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] = ()
    """The alternatives to report, in place of the likeliest."""
    processed_logprobs: bool = False
    """Whether logprobs are those of the distribution that was sampled from."""
    returns_mask: bool = False
    """Whether each token comes with the ids that the filters left."""

    allowed_token_ids: Sequence[int] = ()
    """Empty allows all."""
    bad_words: Sequence[Sequence[int]] = ()
    """The last token of each is masked where the generated tokens end with the rest of it."""
    bad_words_field: str = "bad_words"
    """What an error calls them."""
    repetition_penalty_range: int = 0
    unpenalised_newline: int | None = None
    """A token that the repetition, presence and frequency penalties leave alone."""
    dry: Dry | None = None
    top_n_sigma: float = 0.0
    typical_p: float = 1.0
    xtc: Xtc | None = None
    temperature_last: bool = False

    @property
    def is_filtered(self) -> bool:
        narrowed = self.top_k or self.min_p or self.top_n_sigma or self.xtc
        return bool(narrowed) or self.top_p < 1 or self.typical_p < 1

    @property
    def picks_likeliest(self) -> bool:
        """Whether the first token is the one that the model itself ranks first."""
        harmless = {name: getattr(self, name) for name in _KEEP_THE_LIKELIEST}
        return self == Sampling(temperature=0, **harmless)


_KEEP_THE_LIKELIEST = (
    *("top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("stop_ids", "ignore_eos", "logprobs", "processed_logprobs"),
)
"""The fields that cannot change a first greedy token. Any other must have its default."""


class Opening(NamedTuple):
    """How a sequence starts that takes up a healed prompt, or a choice that a ban has set back."""

    resumed: int = 0
    """How many of the last prompt ids count as generated, for penalties and `bad_words`."""
    allowed: Sequence[int] = ()
    """Unless empty, the first token is one of these."""
    banned: Sequence[int] = ()
    """The first token is none of these."""


PLAIN = Opening()


class CacheNamespace(NamedTuple):
    """Cached scores and KV are shared only within one. It holds all that must keep them apart."""

    salt: str | None = None
    adapter: str | None = None
    """The digest of the adapter whose weights the request runs on."""


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    """What the model sees."""
    hidden: int
    """How many leading ids the server added. They are never listed."""
    text: str
    """What `echo` shows."""
    offsets: Sequence[int] = ()
    """Where each listed token starts in `text`, if the reply needs that."""
    unfinished: bytes = b""
    """The start of a character on which an id prompt ends. The completion may finish it."""
    max_tokens: int = 0
    seed: int | None = None
    healing: Healing | None = None
    ban_tail: str = ""
    """The longest end of its text, case-folded, that new text could make into a ban."""


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    """What the choices hold, and how they are sent. The names are those of the request."""

    n: int
    echo: bool
    logprobs: int | None
    prompt_logprobs: int | None
    return_token_ids: bool
    return_tokens_as_token_ids: bool
    repetition_detection: RepetitionDetection | None
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    stop_token_ids: Sequence[int]
    stream: bool
    stream_options: StreamOptions
    stream_interval: int
    request_id: str | None
    offsets_from_zero: bool
    return_weight_versions: bool
    lists_stops: bool
    greedy_masks: bool
    max_bytes: int


@dataclass(frozen=True, slots=True)
class Plan:
    prompts: list[Prompt]
    sampling: Sampling
    namespace: CacheNamespace
    candidates: int
    """Sequences per prompt, of which the best `reply.n` are returned."""
    stops: StopSet
    bans: StopSet
    """Case-folded."""
    reply: ReplyOptions
    ignored: list[str]
    warnings: list[str]
    named_ids: NamedIds | None = None

    @property
    def is_ranked(self) -> bool:
        return self.candidates > self.reply.n

    @property
    def scores_prompts(self) -> bool:
        return self.lists_prompts or self.reply.prompt_logprobs is not None

    @property
    def lists_prompts(self) -> bool:
        return self.reply.echo and self.reply.logprobs is not None

    @property
    def prompt_bytes(self) -> int:
        """About what the prompts take in the reply.

        A stream sends one piece at a time, but keeps each prompt's `prompt_logprobs` for a while.
        """
        reply, sizes = self.reply, []
        per_token = self.entry_bytes if reply.echo else 0
        if reply.return_token_ids:
            per_token += _ID_BYTES
        if reply.prompt_logprobs is not None:
            per_token += _RANKED_BYTES * (1 + reply.prompt_logprobs)
        for prompt in self.prompts:
            text = len(prompt.text) * (1 if prompt.text.isascii() else 3)
            sizes.append((text if reply.echo else 0) + per_token * len(prompt.ids))
        if named := self.named_ids:
            sizes.append(_ENTRY_BYTES * sum(map(len, named.rows)))
        if not reply.stream:
            return reply.n * sum(sizes)
        return max(sizes) if reply.prompt_logprobs is None else sum(sizes)

    @property
    def entry_bytes(self) -> int:
        """About what one token takes in `logprobs`."""
        if self.reply.logprobs is None:
            return 0
        return _ENTRY_BYTES * (2 + max(self.reply.logprobs, len(self.sampling.logprob_token_ids)))

    @property
    def widest_sequence(self) -> tuple[Sampling, Opening]:
        """Healing and bans add masks later, so the engine checks an example of each beforehand."""
        sampling, opening = self.sampling, Opening(1, (), (0,)) if self.bans.strings else PLAIN
        if any(prompt.healing for prompt in self.prompts):
            opening = opening._replace(allowed=(0,))
            if sampling.constraint:
                sampling = replace(sampling, constraint=replace(sampling.constraint, prefix=" "))
        return sampling, opening
