"""From a request's fields to a plan, the same for every dialect, streamed or not."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import orjson

from completiond.core.constraint import Constraint
from completiond.core.errors import CompletionError, hint, invalid, respell, shown
from completiond.core.infill import Infill
from completiond.core.options import DialectOptions, EngineLimits, RequestSettings
from completiond.core.plan import CacheNamespace, Plan, Prompt, ReplyOptions, Sampling
from completiond.core.prompts import PromptBuilder, check_ids
from completiond.core.request import CompletionRequest
from completiond.core.stops import StopSet
from completiond.core.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5
_PENALTY_RANGE = (1e-6, 1e6)  # Beyond it, penalised logits overflow float32.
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

    def plan(
        self,
        fields: Mapping[str, Any],
        options: DialectOptions,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> Plan:
        """`checkpoint` is called before each prompt, and may raise to end the work."""
        if "prompt" not in fields:
            raise _missing_prompt(fields)
        request = CompletionRequest.parse(fields)
        self.check_model(request.model)
        ignored, warnings = self.name_unknown(chain(options.unknown, request.unknown()))
        candidates = self._candidates(request)
        self._check_sizes(request, candidates)
        infill = self._infill(request)
        sampling = self._sampling(request, candidates, infill)
        builder = PromptBuilder(
            request, options, self.settings, self.limits, self.tokenizer, infill, warnings
        )
        prompts = builder.build(checkpoint)
        self._check_reply_entries(request, prompts, candidates)
        self._check_reply_bytes(request, prompts, candidates)
        from_zero = self.settings.offsets_from_zero or options.offsets_from_zero
        given: dict[str, Any] = vars(request) | {"max_bytes": self.settings.max_reply_bytes}
        given["offsets_from_zero"] = from_zero and not request.echo
        return Plan(
            prompts=prompts,
            sampling=sampling,
            namespace=CacheNamespace(request.cache_salt or None),
            candidates=candidates,
            stops=StopSet(request.stop),
            reply=ReplyOptions(**{name: given[name] for name in ReplyOptions.__annotations__}),
            ignored=ignored,
            warnings=[respell(warning, options.spelling) for warning in warnings],
        )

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
        longest_stop = max(map(len, request.stop), default=0)
        for field, size, limit, unit in (
            ("prompt", prompts, settings.max_prompts, "prompts"),
            (fan_out, prompts * candidates, settings.max_sequences, "sequences over all prompts"),
            ("stop", len(request.stop), settings.max_stops, "strings"),
            ("stop", longest_stop, settings.max_stop_chars, "characters in one string"),
            ("stop_token_ids", len(request.stop_token_ids), settings.max_stops, "ids"),
            ("logit_bias", len(request.logit_bias), most_biases, "entries"),
            ("logprobs", request.logprobs or 0, self.limits.max_logprobs, "alternatives"),
        ):
            if size > limit:
                raise invalid(field, f"is limited to {limit} {unit}; got {size}.")
        if request.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "should be -1 or at least 1; got 0.")

    def _infill(self, request: CompletionRequest) -> Infill | None:
        if request.suffix is None or not (request.suffix or self.infill):
            return None
        if not self.infill:
            raise invalid("suffix", "needs a model with fill-in-the-middle tokens; this has none.")
        if request.echo:
            raise invalid("suffix", "cannot be combined with `echo`.")
        return self.infill

    def _sampling(
        self, request: CompletionRequest, candidates: int, infill: Infill | None
    ) -> Sampling:
        limits, size = self.limits, self.limits.vocab_size
        check_ids("logit_bias", list(request.logit_bias), size)
        check_ids("stop_token_ids", request.stop_token_ids, size)
        greedy = (
            request.temperature < _GREEDY_BELOW or request.top_k == 1 or request.top_p <= 1 / size
        )
        if not greedy and request.temperature < limits.min_temperature:
            raise invalid(
                "temperature",
                f"should be 0 or at least {limits.min_temperature} on the {limits.name} "
                f"engine; got {request.temperature}.",
            )
        low, high = _PENALTY_RANGE
        if not low <= request.repetition_penalty <= high:
            raise invalid(
                "repetition_penalty",
                f"should be from {low} to {high}; got {request.repetition_penalty}.",
            )
        ranked = candidates > request.n
        return Sampling(
            temperature=0.0 if greedy else request.temperature,
            top_p=1.0 if greedy else request.top_p,
            top_k=request.top_k if 1 < request.top_k < size else 0,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            stop_ids=self._stop_ids(request, infill),
            ignore_eos=request.ignore_eos,
            constraint=self._constraint(request),
            logprobs=0 if ranked and request.logprobs is None else request.logprobs,
        )

    def _stop_ids(self, request: CompletionRequest, infill: Infill | None) -> frozenset[int]:
        asked = frozenset(request.stop_token_ids)
        every = asked.union(self.tokenizer.eos_ids, infill.ends if infill else ())
        limit = self.limits.max_stop_ids_with_min_tokens or self.limits.vocab_size - 1
        if request.min_tokens and len(every) > limit:
            raise invalid(
                "stop_token_ids",
                f"is limited to {limit} ids with `min_tokens`, EOS included; got {len(every)}.",
            )
        return asked if request.ignore_eos else every

    def _constraint(self, request: CompletionRequest) -> Constraint | None:
        if not (constraint := request.constraint(self.settings.max_constraint_chars)):
            return None
        # A finished constraint allows only EOS, so forbidding EOS would leave no token to pick.
        for field in ("ignore_eos", "min_tokens"):
            if getattr(request, field):
                raise invalid(field, f"cannot be combined with `{constraint.field}`.")
        return constraint

    def _check_reply_entries(
        self, request: CompletionRequest, prompts: list[Prompt], candidates: int
    ) -> None:
        repeats_prompt = request.echo or request.return_token_ids
        tokens = sum(len(prompt.ids) for prompt in prompts) * request.n if repeats_prompt else 0
        if request.logprobs is not None:
            tokens += sum(prompt.max_tokens for prompt in prompts) * candidates
        entries, limit = tokens * (1 + (request.logprobs or 0)), self.settings.max_logprob_entries
        if entries > limit:
            field = "echo" if request.echo else "return_token_ids"
            raise invalid(
                field if request.logprobs is None else "logprobs",
                f"is limited to {limit} tokens and alternatives in one reply; this request could "
                f"reach {entries}.",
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


def _missing_prompt(fields: Mapping[str, Any]) -> CompletionError:
    """Say what was sent in its place, if that can be told."""
    if "messages" in fields:
        return invalid("prompt", "is required. For `messages`, use /v1/chat/completions.")
    near = next((name for name in islice(fields, _MOST_NAMED) if hint(name, ["prompt"])), None)
    return invalid(
        "prompt", f"is required; the body has {shown(near)}." if near else "is required."
    )
