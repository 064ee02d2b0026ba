"""A validated request for loglikelihoods."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, cast

from completiond.core.errors import CompletionError, invalid
from completiond.core.loglikelihood.boundary import Split, split_ids, split_text
from completiond.core.loglikelihood.request import LoglikelihoodRequest
from completiond.core.loglikelihood.windows import Windows
from completiond.core.planning.plan import CacheNamespace
from completiond.core.planning.prompts import check_chars, check_ids
from completiond.core.planning.validation import Validator
from completiond.core.request.options import DialectOptions, EngineLimits, RequestSettings

_DETAIL_BYTES, _ROW_BYTES = 110, 220
"""About what a listed token and a row take in JSON."""
_ROWS_PER_SEQUENCE = 32
"""Continuations of one token share a sequence, so rows have a limit of their own."""


@dataclass(frozen=True, slots=True)
class LoglikelihoodPlan:
    contexts: list[Windows]
    numbers_contexts: bool
    """Whether the request had a list of them, so that each row says which is its own."""
    detail: Literal["tokens", "words"] | None
    entropy: bool
    correct_words: bool
    namespace: CacheNamespace
    ignored: list[str]
    warnings: list[str]

    @property
    def context_tokens(self) -> int:
        return sum(len(each.split.context) for each in self.contexts)

    @property
    def scored_tokens(self) -> int:
        return sum(len(row.ids) for each in self.contexts for row in each.split.continuations)

    @property
    def reply_bytes(self) -> int:
        rows = sum(len(each.split.continuations) for each in self.contexts)
        return _ROW_BYTES * rows + (_DETAIL_BYTES * self.scored_tokens if self.detail else 0)

    @property
    def sequences(self) -> int:
        return sum(map(len, self.contexts))


def plan_loglikelihood(
    validator: Validator,
    fields: Mapping[str, Any],
    options: DialectOptions,
    checkpoint: Callable[[], None] = lambda: None,
) -> LoglikelihoodPlan:
    """`checkpoint` is called before each text is tokenized, and may raise to end the work."""
    request = LoglikelihoodRequest.parse(fields)
    validator.check_model(request.model)
    ignored, warnings = validator.name_unknown(chain(options.unknown, request.unknown()))
    settings, window = validator.settings, _window(request, validator.limits)
    stride = request.stride or window // 2
    if stride >= window:
        raise invalid("stride", f"should be less than the window, {window}; got {stride}.")
    _check_sizes(request, settings)
    contexts, most_labels = [], _most_labels(request, validator.limits)
    for split in _splits(validator, request, checkpoint):
        for number, continuation in enumerate(split.continuations):
            if not continuation.ids:
                raise _nothing_to_score(number)
        bos = [] if validator.tokenizer.missing_bos(split.context) else validator.tokenizer.bos
        contexts.append(Windows(split, bos, window, stride, request.correct_words, most_labels))
    plan = LoglikelihoodPlan(
        contexts=contexts,
        numbers_contexts=request.contexts is not None,
        detail=request.detail,
        entropy=request.entropy,
        correct_words=request.correct_words,
        namespace=CacheNamespace(request.cache_salt or None),
        ignored=ignored,
        warnings=warnings,
    )
    longest = max(each.longest for each in contexts)
    if (count := plan.sequences) > settings.max_sequences:
        limit = f"makes {count} windows, and a request is limited to {settings.max_sequences}."
        if longest > window:
            raise invalid("stride", f"of {stride} {limit} Raise it, or send less at a time.")
        raise invalid("continuations", f"{limit} Send less at a time.")
    if request.detail and (listed := plan.scored_tokens) > settings.max_logprob_entries:
        raise invalid(
            "detail", f"is limited to {settings.max_logprob_entries} tokens; got {listed}."
        )
    if longest > window:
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
    if limits.why_no_entropy:
        field = "entropy" if request.entropy else "correct_words"
        raise invalid(
            field, f"is not available on the {limits.name} engine {limits.why_no_entropy}."
        )
    return limits.window_for_entropy


def _most_labels(request: LoglikelihoodRequest, limits: EngineLimits) -> int:
    """A shared sequence gives the logprobs of a sampled position, and no ranks or entropies."""
    needs_more = request.detail == "tokens" or request.entropy or request.correct_words
    if needs_more or "raw_logprobs" not in limits.logprobs_modes:
        return 1
    return limits.max_logprob_token_ids or limits.vocab_size


def _check_sizes(request: LoglikelihoodRequest, settings: RequestSettings) -> None:
    contexts, given = request.contexts or [request.context], request.continuations
    if request.contexts and request.context:
        raise invalid("contexts", "cannot be combined with `context`.")
    if len({type(each) for each in chain(given, filter(None, contexts))}) > 1:
        raise invalid(
            "continuations",
            f"should all be text, or all be token ids, as `{request.context_field}` is.",
        )
    most = 4 * settings.max_prompt_chars
    for field, texts in ((request.context_field, contexts), ("continuations", given)):
        if len(texts) > settings.max_prompts:
            raise invalid(field, f"is limited to {settings.max_prompts}; got {len(texts)}.")
        for each in texts:
            check_chars(field, each, settings)
        if (size := sum(map(len, texts))) > most:
            raise invalid(field, f"is limited to {most} characters or ids; got {size}.")
    if "" in given:
        raise _nothing_to_score(given.index(""))
    for size, limit, unit in (
        (len(given), _ROWS_PER_SEQUENCE * settings.max_sequences, "rows"),
        (sum(map(len, given)), most, "characters or ids"),
    ):
        if (total := size * len(contexts)) > limit:
            problem = f"is limited to {limit} {unit} over all contexts; got {total}."
            raise invalid("continuations", problem)


def _splits(
    validator: Validator, request: LoglikelihoodRequest, checkpoint: Callable[[], None]
) -> Iterator[Split]:
    contexts, given = request.contexts or [request.context], request.continuations
    tokenizer, size = validator.tokenizer, validator.limits.vocab_size
    listed = request.detail is not None
    if isinstance(given[0], list):
        before = [cast(list[int], context or []) for context in contexts]
        after = cast(list[list[int]], given)
        for field, lists in ((request.context_field, before), ("continuations", after)):
            for ids in lists:
                check_ids(field, ids, size)
        yield from split_ids(tokenizer, before, after, with_offsets=listed, checkpoint=checkpoint)
        return
    for context in contexts:
        split = split_text(
            tokenizer,
            cast(str, context),
            cast(list[str], given),
            adds_bos=request.add_special_tokens,
            with_offsets=listed,
            max_chars=4 * validator.settings.max_prompt_chars // len(contexts),
            checkpoint=checkpoint,
        )
        check_ids(request.context_field, split.context, size)
        for continuation in split.continuations:
            check_ids("continuations", continuation.ids, size)
        yield split


def _nothing_to_score(number: int) -> CompletionError:
    return invalid("continuations", f"has no tokens to score at index {number}.")
