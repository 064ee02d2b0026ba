"""A validated request for loglikelihoods, and the windows that it is scored in."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple, cast

from completiond.core.errors import CompletionError, invalid
from completiond.core.loglikelihood.boundary import Split, split_ids, split_text
from completiond.core.loglikelihood.request import LoglikelihoodRequest
from completiond.core.options import EngineLimits
from completiond.core.plan import CacheNamespace
from completiond.core.prompts import check_chars, check_ids
from completiond.core.validation import Validator

_ANY_TOKEN = 0
_DETAIL_BYTES = 110
"""About what a listed token takes in JSON."""


class Window(NamedTuple):
    """One sequence for the engine."""

    continuation: int
    offset: int
    """How many of the continuation's tokens earlier windows have scored."""
    ids: list[int]
    start: int
    """The ids from here on are scored."""


@dataclass(frozen=True, slots=True)
class LoglikelihoodPlan:
    split: Split
    bos: list[int]
    """What every window starts with."""
    window: int
    stride: int
    detail: Literal["tokens", "words"] | None
    entropy: bool
    correct_words: bool
    namespace: CacheNamespace
    ignored: list[str]
    warnings: list[str]

    @property
    def tokens(self) -> int:
        """The context counts once."""
        return len(self.split.context) + sum(len(each.ids) for each in self.split.continuations)

    @property
    def reply_bytes(self) -> int:
        return _DETAIL_BYTES * (self.tokens - len(self.split.context)) if self.detail else 0

    @property
    def window_count(self) -> int:
        count = sum(len(ends) for _, ends in self.ends())
        full = [length for length, _ in self.ends() if length >= self.window]
        return count + len(full) if self.correct_words else count

    def ends(self) -> Iterator[tuple[int, range]]:
        """For each continuation: its length with the context, and where its windows would end.

        The first window ends at the same place for all, so that all see the same context.
        """
        start = len(self.split.context)
        lengths = [start + len(each.ids) for each in self.split.continuations]
        first = self.window if start < self.window else min(start + self.stride, max(lengths))
        for length in lengths:
            yield length, range(first, max(first, length) + self.stride, self.stride)

    def windows(self) -> Iterator[Window]:
        """Every token is scored once, with at least `window - stride` tokens before it.

        With `correct_words`, so is one more after the last, for the chance that a word ends there.
        """
        context, start = self.split.context, len(self.split.context)
        for number, (length, ends) in enumerate(self.ends()):
            own, scored = self.split.continuations[number].ids, start
            for end in ends:
                # A last window reaches back as far as it can.
                end = min(end, length) if end > ends.start else end
                begin = end - self.window + len(self.bos)
                ids = self.bos + context[begin:] + own[max(begin - start, 0) : end - start]
                # The last word's correction needs the distribution after it, so a token follows.
                if self.correct_words and length < self.window:
                    ids.append(_ANY_TOKEN)
                yield Window(number, scored - start, ids, len(self.bos) + scored - begin)
                scored = end
            # If that token did not fit, it gets a window of its own.
            if self.correct_words and length >= self.window:
                ids = self.bos + ids[max(len(ids) + 1 - self.window, 0) + len(self.bos) :]
                yield Window(number, len(own), [*ids, _ANY_TOKEN], len(ids))


def plan_loglikelihood(
    validator: Validator, fields: Mapping[str, Any], checkpoint: Callable[[], None] = lambda: None
) -> LoglikelihoodPlan:
    """`checkpoint` is called before each text is tokenized, and may raise to end the work."""
    request = LoglikelihoodRequest.parse(fields)
    validator.check_model(request.model)
    ignored, warnings = validator.name_unknown(request.unknown())
    settings, window = validator.settings, _window(request, validator.limits)
    stride = request.stride or window // 2
    if stride >= window:
        raise invalid("stride", f"should be less than the window, {window}; got {stride}.")
    split = _split(validator, request, checkpoint)
    bos = [] if validator.tokenizer.missing_bos(split.context) else validator.tokenizer.bos
    namespace = CacheNamespace(request.cache_salt or None)
    plan = LoglikelihoodPlan(
        *(split, bos, window, stride),
        *(request.detail, request.entropy, request.correct_words),
        *(namespace, ignored, warnings),
    )
    if (windows := plan.window_count) > settings.max_sequences:
        raise invalid(
            "stride",
            f"of {stride} makes {windows} windows, and a request is limited to "
            f"{settings.max_sequences}. Raise it, or send less at a time.",
        )
    if (
        request.detail
        and (listed := plan.tokens - len(split.context)) > settings.max_logprob_entries
    ):
        raise invalid(
            "detail", f"is limited to {settings.max_logprob_entries} tokens; got {listed}."
        )
    if (longest := max(length for length, _ in plan.ends())) > window:
        warnings.append(
            f"{longest} tokens do not fit the window of {window}, so some were scored with only "
            f"the {window - stride} or more tokens before them."
        )
    return plan


def _window(request: LoglikelihoodRequest, limits: EngineLimits) -> int:
    if request.entropy and not request.detail:
        raise invalid("entropy", 'needs a `detail` of "tokens" or "words".')
    if request.correct_words and request.detail != "words":
        raise invalid("correct_words", 'needs a `detail` of "words".')
    if not (request.entropy or request.correct_words):
        return limits.window
    if limits.no_summaries:
        field = "entropy" if request.entropy else "correct_words"
        raise invalid(field, f"is not available on the {limits.name} engine {limits.no_summaries}.")
    return limits.summary_window or limits.window


def _split(
    validator: Validator, request: LoglikelihoodRequest, checkpoint: Callable[[], None]
) -> Split:
    settings, context, given = validator.settings, request.context, request.continuations
    if len(given) > settings.max_prompts:
        raise invalid("continuations", f"is limited to {settings.max_prompts}; got {len(given)}.")
    if len({type(each) for each in chain(given, [context] if context else [])}) > 1:
        raise invalid("continuations", "should all be text, or all be token ids, as `context` is.")
    for field, each in chain([("context", context)], (("continuations", c) for c in given)):
        check_chars(field, each, settings)
        if isinstance(each, list):
            check_ids(field, each, validator.limits.vocab_size)
    if "" in given:
        raise _nothing_to_score(given.index(""))
    most, listed = 4 * settings.max_prompt_chars, request.detail is not None
    if (size := sum(map(len, given))) > most:
        raise invalid("continuations", f"is limited to {most} characters or ids; got {size}.")
    if isinstance(given[0], list):
        split = split_ids(
            validator.tokenizer,
            cast(list[int], context or []),
            cast(list[list[int]], given),
            with_offsets=listed,
            checkpoint=checkpoint,
        )
    else:
        split = split_text(
            validator.tokenizer,
            cast(str, context),
            cast(list[str], given),
            with_offsets=listed,
            max_chars=most,
            checkpoint=checkpoint,
        )
    check_ids("context", split.context, validator.limits.vocab_size)
    for number, continuation in enumerate(split.continuations):
        check_ids("continuations", continuation.ids, validator.limits.vocab_size)
        if not continuation.ids:
            raise _nothing_to_score(number)
    return split


def _nothing_to_score(number: int) -> CompletionError:
    return invalid("continuations", f"has no tokens to score at index {number}.")
