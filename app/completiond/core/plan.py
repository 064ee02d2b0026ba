"""A validated request. Only this reaches an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from completiond.core.constraint import Constraint
from completiond.core.request import CompletionRequest
from completiond.core.stops import StopSet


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
    cache_salt: str | None = None

    @property
    def picks_likeliest(self) -> bool:
        """Whether the first token is the one that the model itself ranks first."""
        return (
            self.temperature == 0
            and self.repetition_penalty == 1
            and not (self.logit_bias or self.min_tokens or self.constraint)
        )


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


@dataclass(frozen=True, slots=True)
class Plan:
    request: CompletionRequest
    prompts: list[Prompt]
    sampling: Sampling
    candidates: int
    """Sequences per prompt, of which the best `request.n` are returned."""
    stops: StopSet
    offsets_from_zero: bool
    ignored: list[str]
    warnings: list[str]

    @property
    def scores_prompts(self) -> bool:
        return self.request.echo and self.request.logprobs is not None
