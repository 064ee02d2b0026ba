"""From a request's fields to a plan, the same for every dialect, streamed or not."""

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import orjson

from completiond.core.choices.stops import StopSet
from completiond.core.errors import (
    CompletionError,
    Conflict,
    hint,
    incompatible,
    invalid,
    respell,
    respelt,
    shown,
)
from completiond.core.planning.named_ids import check_named_ids
from completiond.core.planning.plan import CacheNamespace, Plan, Prompt, ReplyOptions, Sampling
from completiond.core.planning.prompts import PromptBuilder
from completiond.core.planning.sampling import SamplingBuilder
from completiond.core.request.completion import TRUNCATIONS, CompletionRequest
from completiond.core.request.options import DialectOptions, EngineLimits, RequestSettings
from completiond.core.request.spellings import ALIASES, rename
from completiond.core.tokens.infill import Infill
from completiond.core.tokens.tokenizer import Tokenizer

MOST_BANS, MOST_BREAKERS, MOST_NAMED_IDS = 1024, 64, 128
_OVERRULED = {alias: f" It contradicts `{name}`." for alias, name in ALIASES.items()}
_MOST_NAMED = 100
_KEPT_TOKEN_BYTES = 100
"""What a token counts for while its candidate waits to be ranked."""


@dataclass(frozen=True)
class Validator:
    names: list[str]
    """The served name, then its aliases."""
    settings: RequestSettings
    limits: EngineLimits
    tokenizer: Tokenizer
    infill: Infill | None
    adapters: Collection[str] = ()
    """A live view of the adapters' names."""
    _last: deque[tuple[object, Sampling, ReplyOptions]] = dataclasses.field(
        default_factory=lambda: deque(maxlen=1), init=False
    )

    def plan(
        self,
        fields: Mapping[str, Any],
        options: DialectOptions,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> Plan:
        """`checkpoint` is called before each prompt, and may raise to end the work."""
        if "prompt" not in fields:
            raise _missing_prompt(fields)
        fields, spelling = rename(fields)
        defaults = {n: v for n, v in self.settings.defaults.items() if fields.get(n) is None}
        if _scores_prompts(fields, options):
            # The client finds its tokens' scores by their positions, which a cut would move.
            defaults = {n: value for n, value in defaults.items() if n not in TRUNCATIONS}
        least = fields.get("min_tokens")
        if isinstance(least, int) and isinstance(most := defaults.get("max_tokens"), int):
            defaults["max_tokens"] = most if most < 0 else max(most, least)
        unknown = list(islice(options.unknown, _MOST_NAMED + 1))
        if spelling or options.unknown:
            options = replace(options, spelling={**options.spelling, **spelling}, unknown=unknown)
        notes: list[str] = []
        while True:
            try:
                plan = self._plan(CompletionRequest.parse(fields | defaults), options, checkpoint)
            except CompletionError as error:
                # A default gives way to what the client sent. `max_tokens` would only get another.
                named = (n for n in _at_fault(error) if n in defaults and n != "max_tokens")
                if not (name := next(named, None)):
                    raise respelt(error, spelling) from None
                del defaults[name]
                notes.append(f"The server's default for `{name}` does not apply: {error.message}")
            else:
                plan.warnings.extend(respell(note, options.spelling) for note in notes)
                return plan

    def _plan(
        self, request: CompletionRequest, options: DialectOptions, checkpoint: Callable[[], None]
    ) -> Plan:
        settings, limits = self.settings, self.limits
        self.check_model(request.model)
        unknown = ((name, _OVERRULED.get(name, advice)) for name, advice in request.unknown())
        ignored, warnings = self.name_unknown(chain(options.unknown, unknown))
        request = self._with_widths(request, options)
        candidates = self._candidates(request)
        self._check_sizes(request, candidates)
        infill = self._infill(request)
        sampling, reply = self._for_all_prompts(request, options, infill)
        warnings += sampling.constraint.warnings if sampling.constraint else ()
        builder = PromptBuilder(
            request, options, settings, limits, self.tokenizer, infill, self.infill, warnings
        )
        prompts = builder.build(checkpoint)
        if request.token_healing:
            prompts = builder.healed(prompts, checkpoint)
        if (bans := StopSet(map(str.casefold, request.banned_strings))).strings:
            prompts = builder.with_ban_tails(prompts, bans, checkpoint)
        self._check_reply_entries(request, prompts, candidates)
        self._check_reply_bytes(request, prompts, candidates)
        if options.named_ids:
            check_named_ids(options.named_ids, len(prompts[0].ids), settings, limits)
        return Plan(
            prompts=prompts,
            sampling=sampling,
            namespace=CacheNamespace(request.cache_salt or None),
            candidates=candidates,
            stops=StopSet(request.stop),
            bans=bans,
            reply=reply,
            ignored=ignored,
            warnings=[respell(warning, options.spelling) for warning in warnings],
            named_ids=options.named_ids,
        )

    def _for_all_prompts(
        self, request: CompletionRequest, options: DialectOptions, infill: Infill | None
    ) -> tuple[Sampling, ReplyOptions]:
        """A client's requests mostly differ only in prompt and seed, so the last result is kept."""
        settings = self.settings
        wants_masks = options.sampling_masks and settings.return_sampling_mask
        from_zero = settings.offsets_from_zero or options.offsets_from_zero
        given: dict[str, Any] = vars(request) | {
            "prompt": None,
            "seed": None,
            "max_bytes": settings.max_reply_bytes,
            "offsets_from_zero": from_zero and not request.echo,
            "lists_stops": options.lists_stops,
            "greedy_masks": wants_masks,
        }
        for last, sampling, reply in tuple(self._last):
            if last == given:
                return sampling, reply
        is_ranked = request.best_of > request.n
        sampling = SamplingBuilder(request, settings, self.limits, self.tokenizer, infill).build(
            0 if is_ranked and request.logprobs is None else request.logprobs
        )
        if wants_masks and sampling.temperature and sampling.is_filtered:
            sampling = replace(sampling, returns_mask=True)
        fields: dict[str, Any] = given | {"greedy_masks": wants_masks and not sampling.temperature}
        reply = ReplyOptions(**{name: fields[name] for name in ReplyOptions.__annotations__})
        self._last.append((given, sampling, reply))
        return sampling, reply

    def check_model(self, name: str | None) -> None:
        if name and name not in self.adapters and {name, "*"}.isdisjoint(self.names):
            served = ", ".join(shown(each, 400) for each in [self.names[0], *self.adapters][:20])
            raise CompletionError(
                f"`model` is {shown(name)}, but this server has only {served}.",
                param="model",
                status=404,
                code="model_not_found",
            )

    def name_unknown(self, unknown: Iterable[tuple[str, str]]) -> tuple[list[str], list[str]]:
        """The names of unknown fields, and a warning for each."""
        found = [(name[:80], advice) for name, advice in islice(unknown, _MOST_NAMED + 1)]
        if found and self.settings.strict:
            name, advice = found[0]
            raise CompletionError(
                f"Unknown field {shown(name)}.{advice}", param=name, code="unknown_parameter"
            )
        warnings = [f"Unknown field {shown(name)} was ignored.{advice}" for name, advice in found]
        if len(found) > _MOST_NAMED:
            warnings[-1] = "Further unknown fields were ignored."
        return [name for name, _ in found[:_MOST_NAMED]], warnings

    def _with_widths(
        self, request: CompletionRequest, options: DialectOptions
    ) -> CompletionRequest:
        """Check how many alternatives are asked for, and make -1 the size of the vocabulary."""
        size = self.limits.vocab_size
        widths: dict[str, Any] = {}
        most = self.settings.limit_logprobs(min(size, self.limits.max_logprobs))
        for field in ("logprobs", "prompt_logprobs"):
            if (asked := getattr(request, field)) == -1:
                widths[field] = size
            if widths.get(field, asked or 0) > most:
                cause = "the vocabulary" if most == size else "the `max_logprobs` setting"
                raise invalid(field, f"is limited to {most} alternatives by {cause}; got {asked}.")
        if request.logprob_token_ids and request.logprobs is None:
            raise invalid("logprob_token_ids", "needs `logprobs`.")
        if request.logprob_token_ids and request.max_tokens == 0:
            raise invalid("logprob_token_ids", "is for generated tokens, and `max_tokens` is 0.")
        implied = options.echo_has_ranks and request.echo and not request.stream
        if implied and request.prompt_logprobs is None:
            widths["prompt_logprobs"] = widths.get("logprobs", request.logprobs)
        return request.model_copy(update=widths) if widths else request

    def _candidates(self, request: CompletionRequest) -> int:
        best_of, n = request.best_of, request.n
        if 1 < best_of < n:
            raise invalid("best_of", f"should be at least `n`, {n}; got {best_of}.")
        if best_of > n and request.stream:
            raise invalid("best_of", f"cannot exceed `n`, {n}, with `stream`; got {best_of}.")
        return max(best_of, n)

    def _check_sizes(self, request: CompletionRequest, candidates: int) -> None:
        settings, prompts = self.settings, len(request.prompt)
        fan_out = "best_of" if candidates > request.n else "n"
        most_biases = min(settings.max_logit_bias, self.limits.max_logit_bias or 2**31)
        most_named = self.limits.max_logprob_token_ids or max(MOST_NAMED_IDS, settings.max_logprobs)
        for field, limit in (
            ("stop", settings.max_stops),
            ("banned_strings", MOST_BANS),
            ("bad_words", MOST_BANS),
            ("dry_sequence_breakers", MOST_BREAKERS),
        ):
            if strings := getattr(request, field):
                if len(strings) > limit:
                    raise _too_many(field, len(strings), limit, "strings")
                if (longest := max(map(len, strings))) > (most := settings.max_stop_chars):
                    raise _too_many(field, longest, most, "characters in one string")
        for field, size, limit, unit in (
            ("prompt", prompts, settings.max_prompts, "prompts"),
            (fan_out, prompts * candidates, settings.max_sequences, "sequences over all prompts"),
            ("stop_token_ids", len(request.stop_token_ids), settings.max_stops, "ids"),
            ("logit_bias", len(request.logit_bias), most_biases, "entries"),
            ("custom_token_bans", len(request.custom_token_bans), MOST_BANS, "ids"),
            ("allowed_token_ids", len(request.allowed_token_ids), self.limits.vocab_size, "ids"),
            ("logprob_token_ids", len(request.logprob_token_ids), most_named, "ids"),
        ):
            if size > limit:
                raise _too_many(field, size, limit, unit)

    def _infill(self, request: CompletionRequest) -> Infill | None:
        if request.suffix is None or not (request.suffix or self.infill):
            return None
        if not self.infill:
            raise invalid("suffix", "needs a model with fill-in-the-middle tokens; this has none.")
        if request.echo:
            raise incompatible("suffix", "echo")
        return self.infill

    def _check_reply_entries(
        self, request: CompletionRequest, prompts: list[Prompt], candidates: int
    ) -> None:
        given = request.n * sum(len(prompt.ids) for prompt in prompts)
        repeated = "echo" if request.echo else "return_token_ids"
        entries = {repeated: given if getattr(request, repeated) else 0}
        if request.logprobs is not None:
            sampled = candidates * sum(prompt.max_tokens for prompt in prompts)
            alternatives = request.logprobs if request.echo else 0
            entries = {"logprobs": entries[repeated] * (1 + alternatives)}
            entries["logprobs"] += sampled * (
                1 + (len(request.logprob_token_ids) or request.logprobs)
            )
        if request.prompt_logprobs is not None:
            entries["prompt_logprobs"] = given * (1 + request.prompt_logprobs)
        if (total := sum(entries.values())) > (limit := self.settings.max_logprob_entries):
            raise invalid(
                max(entries, key=entries.__getitem__),
                f"is limited to {limit} tokens and alternatives in one reply; this request could "
                f"reach {total}.",
            )

    def _check_reply_bytes(
        self, request: CompletionRequest, prompts: list[Prompt], candidates: int
    ) -> None:
        limit = self.settings.max_reply_bytes
        if request.echo:
            size = request.n * sum(len(orjson.dumps(prompt.text)) for prompt in prompts)
            if size > limit:
                raise invalid(
                    "echo",
                    f"is limited to {limit} bytes in one reply; with `n` of {request.n}, this "
                    f"request would repeat {size}.",
                )
        if candidates > request.n:
            # A prompt's candidates are let go once they are ranked, so prompts do not add up.
            longest = max(prompt.max_tokens for prompt in prompts)
            if (size := candidates * longest * _KEPT_TOKEN_BYTES) > limit:
                raise invalid(
                    "best_of",
                    f"is limited to {limit} bytes of candidates; {candidates} of {longest} tokens "
                    f"could reach {size}. Lower it or `max_tokens`.",
                )


def _at_fault(error: CompletionError) -> list[str]:
    """The fields, or for a nested one the field that holds it."""
    paths = [error.param or "", *(error.others if isinstance(error, Conflict) else ())]
    return [re.split(r"[.\[]", path)[0] for path in paths]


def _scores_prompts(fields: Mapping[str, Any], options: DialectOptions) -> bool:
    echoes = fields.get("echo") and fields.get("logprobs") is not None
    return bool(echoes or options.named_ids) or fields.get("prompt_logprobs") is not None


def _too_many(field: str, size: int, limit: int, unit: str) -> CompletionError:
    return invalid(field, f"is limited to {limit} {unit}; got {size}.")


def _missing_prompt(fields: Mapping[str, Any]) -> CompletionError:
    """Say what was sent in its place, if that can be told."""
    if "messages" in fields:
        return invalid("prompt", "is required. For `messages`, use /v1/chat/completions.")
    near = next((name for name in islice(fields, _MOST_NAMED) if hint(name, ["prompt"])), None)
    return invalid(
        "prompt", f"is required; the body has {shown(near)}." if near else "is required."
    )
