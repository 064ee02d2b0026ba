"""A request's sampling fields, checked against each other and the engine, as a `Sampling`."""

from dataclasses import dataclass

from completiond.core.errors import Conflict, incompatible, invalid, shown
from completiond.core.planning.plan import Dry, Sampling, Xtc
from completiond.core.planning.prompts import check_ids
from completiond.core.request.completion import CompletionRequest
from completiond.core.request.constraint import Constraint
from completiond.core.request.options import EngineLimits, RequestSettings
from completiond.core.tokens.infill import Infill
from completiond.core.tokens.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5
_HOTTEST = 2
"""Unless the filters come first."""
_PENALTY_RANGE = (1e-6, 1e6)  # Beyond it, penalised logits overflow float32.
_MASK_FIELDS = ("bad_words", "custom_token_bans", "ban_eos_token")
_BREAKER_BYTES = 32
"""A longer breaker is found by its end."""
_ID_FIELDS = ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids")


@dataclass(frozen=True)
class SamplingBuilder:
    request: CompletionRequest
    settings: RequestSettings
    limits: EngineLimits
    tokenizer: Tokenizer
    infill: Infill | None

    def build(self, logprobs: int | None) -> Sampling:
        request, size = self.request, self.limits.vocab_size
        for field in (*_ID_FIELDS, "custom_token_bans"):
            check_ids(field, list(getattr(request, field)), size)
        low, high = _PENALTY_RANGE
        if not low <= request.repetition_penalty <= high:
            raise invalid(
                "repetition_penalty",
                f"should be from {low} to {high}; got {request.repetition_penalty}.",
            )
        greedy, processed = self._greedy(), self._processed(logprobs)
        temperature = 0.0 if greedy else request.temperature
        top_k = request.top_k if 1 < request.top_k < size else 0
        if greedy and processed and request.do_sample and request.temperature >= _GREEDY_BELOW:
            # A filter leaves one token. Its processed logprob is 0, which greedy would not show.
            temperature, top_k = 1.0, 1
        penalised = request.repetition_penalty_range if request.repetition_penalty != 1 else 0
        masks = (name for name in _MASK_FIELDS if getattr(request, name))
        return Sampling(
            temperature=temperature,
            top_p=1.0 if greedy else request.top_p,
            top_k=top_k,
            min_p=request.min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            stop_ids=self._stop_ids(),
            ignore_eos=request.ignore_eos,
            constraint=self._constraint(),
            logprobs=logprobs,
            logprob_token_ids=tuple(dict.fromkeys(request.logprob_token_ids)),
            processed_logprobs=processed,
            allowed_token_ids=tuple(set(request.allowed_token_ids)),
            bad_words=self._bad_words(),
            bad_words_field=next(masks, "bad_words"),
            repetition_penalty_range=self._range(penalised),
            unpenalised_newline=self._unpenalised_newline(),
            dry=self._dry(),
            top_n_sigma=0.0 if greedy else max(request.top_n_sigma, 0.0),
            typical_p=1.0 if greedy else request.typical_p or 1.0,
            xtc=None if greedy else self._xtc(),
            temperature_last=request.temperature_last and not greedy and request.temperature != 1,
        )

    def _greedy(self) -> bool:
        request, limits = self.request, self.limits
        temperature = request.temperature
        if temperature > _HOTTEST and not request.temperature_last:
            raise Conflict(
                "temperature",
                f"should be less than or equal to {_HOTTEST} without `temperature_last`; "
                f"got {temperature:g}.",
                ["temperature_last"],
            )
        if temperature < _GREEDY_BELOW or request.top_k == 1 or not request.do_sample:
            return True
        if request.top_p <= 1 / limits.vocab_size:
            return True
        if temperature < limits.min_temperature:
            raise invalid(
                "temperature",
                f"should be 0 or at least {limits.min_temperature} on the {limits.name} "
                f"engine; got {temperature}.",
            )
        return False

    def _processed(self, logprobs: int | None) -> bool:
        mode = self.request.logprobs_mode or self.settings.logprobs_mode
        if logprobs is not None and mode not in self.limits.logprobs_modes:
            raise invalid(
                "logprobs_mode",
                f"of {mode} needs a server that was started with that `logprobs_mode` setting: "
                f"the {self.limits.name} engine has one mode for all requests.",
            )
        return logprobs is not None and mode == "processed_logprobs"

    def _end_ids(self) -> tuple[int, ...]:
        every = (*self.tokenizer.eos_ids, *(self.infill.ends if self.infill else ()))
        return tuple(token for token in every if token < self.limits.vocab_size)

    def _stop_ids(self) -> frozenset[int]:
        request = self.request
        asked = frozenset(request.stop_token_ids)
        every = asked.union(self._end_ids())
        limit = self.limits.max_stop_ids_with_min_tokens or self.limits.vocab_size - 1
        if request.min_tokens and len(every) > limit:
            raise Conflict(
                "stop_token_ids",
                f"is limited to {limit} ids with `min_tokens`, EOS included; got {len(every)}.",
                ["min_tokens"],
            )
        return asked if request.ignore_eos else every

    def _constraint(self) -> Constraint | None:
        if not (constraint := self.request.constraint(self.settings.max_constraint_chars)):
            return None
        # A finished constraint allows only EOS, so forbidding EOS would leave no token to pick.
        # A ban starts the sequence anew from its middle, where vLLM cannot start a grammar.
        for field in ("ignore_eos", "ban_eos_token", "min_tokens", "banned_strings"):
            if getattr(self.request, field):
                raise incompatible(field, constraint.field)
        return constraint

    def _bad_words(self) -> tuple[tuple[int, ...], ...]:
        """As in vLLM: each word, and the word after a space if that has equally many tokens."""
        ends = self._end_ids() if self.request.ban_eos_token else ()
        words: list[tuple[int, ...]] = [(t,) for t in (*self.request.custom_token_bans, *ends)]
        for word in self.request.bad_words:
            bare, spaced = (self.tokenizer.encode(lead + word.lstrip()).ids for lead in ("", " "))
            if not bare:
                raise invalid("bad_words", f"should hold words; got {shown(word)}.")
            check_ids("bad_words", bare, self.limits.vocab_size)
            words += map(tuple, [bare, spaced] if len(spaced) == len(bare) else [bare])
        return tuple(dict.fromkeys(words))

    def _dry(self) -> Dry | None:
        request = self.request
        if not request.dry_multiplier:
            return None
        if request.dry_base < 1:
            raise invalid("dry_base", f"should be at least 1; got {request.dry_base}.")
        vocabulary = self.tokenizer.vocabulary
        texts = [text for text in dict.fromkeys(request.dry_sequence_breakers) if text]
        encoded = [text.encode()[-_BREAKER_BYTES:] for text in texts]
        spans_tokens = any(len(data) > 1 for data in encoded)
        breakers: set[int] = set()
        for text in texts:
            breakers.update(vocabulary.containing(text.encode()))
            # A penalty on a name's last token would make the model misspell it.
            for lead in ("", " "):
                breakers.update(self.tokenizer.encode_inner(lead + text)[-1:])
        return Dry(
            request.dry_multiplier,
            request.dry_base,
            min(max(request.dry_allowed_length, 1), self.limits.window),
            self._range(request.dry_range),
            tuple(token for token in breakers if token < self.limits.vocab_size),
            encoded if spans_tokens else (),
            vocabulary.packed if spans_tokens else b"",
        )

    def _unpenalised_newline(self) -> int | None:
        request = self.request
        penalties = request.presence_penalty, request.frequency_penalty
        if request.penalize_nl or not (any(penalties) or request.repetition_penalty != 1):
            return None
        return next(iter(self.tokenizer.vocabulary.within(b"\n")), None)

    def _xtc(self) -> Xtc | None:
        probability, threshold = self.request.xtc_probability, self.request.xtc_threshold
        if not probability or threshold > 0.5:  # Above one half, no two tokens can reach it.
            return None
        breaks = self.tokenizer.vocabulary.containing(b"\n")
        return Xtc(probability, threshold, (*self._end_ids(), *breaks))

    def _range(self, tokens: int) -> int:
        return tokens if 0 < tokens < self.limits.window else 0
