"""AsyncLLM, in our process tree, behind the engine protocol."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

import vllm
from vllm.exceptions import VLLMClientError, VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from completiond.core.constraint import Constraint
from completiond.core.errors import CompletionError, first_line, invalid
from completiond.core.events import FLOOR, Token
from completiond.core.plan import Sampling
from completiond.core.rules import Abilities
from completiond.core.tokenizer import Tokenizer
from completiond.engines.base import EngineInfo, Load, Scores, Step, engine_died, not_numbers
from completiond.engines.children import Children
from completiond.engines.grammar import Grammars, dead_end
from completiond.engines.progress import Progress
from completiond.engines.vllm.arguments import parse_arguments
from completiond.engines.vllm.params import sampling_params
from completiond.engines.vllm.ranks import choose_rank
from completiond.engines.vllm.scoring import Scorer

log = logging.getLogger(__name__)
T = TypeVar("T")


class _Heartbeat(StatLoggerBase):  # type: ignore[misc]
    """vLLM reports statistics after every step, also in the middle of a long prefill."""

    def __init__(self, ranks: list[Progress], vllm_config: Any, engine_index: int = 0) -> None:
        self._progress = ranks[engine_index % len(ranks)]

    def record(self, *_: Any, **__: Any) -> None:
        self._progress.beat()

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    def __init__(self, options: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        arguments = parse_arguments(options)
        self._grammars = Grammars(tokenizer)
        self._ranks = [Progress()]
        self._children = Children()
        with self._children.adopt():
            config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
            parallel = config.parallel_config
            runs_v1 = not getattr(config, "use_v2_model_runner", True)  # 0.35 has only V2.
            if config.device_config.device_type == "cpu" and runs_v1:
                repair = f"{__package__}.cpu_seeds.Extension"
                parallel.worker_extension_cls = parallel.worker_extension_cls or repair
            if not parallel.local_engines_only:
                self._ranks = [Progress() for _ in range(parallel.data_parallel_size)]
            self._llm = AsyncLLM.from_vllm_config(
                config,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=[partial(_Heartbeat, self._ranks)],
                enable_log_requests=arguments.enable_log_requests,
            )
        self._numbers = count()
        self._uses_llguidance = config.structured_outputs_config.backend == "guidance"
        model, scheduler = config.model_config, config.scheduler_config
        self._scorer = Scorer(
            window=model.max_model_len,
            block_size=config.cache_config.block_size,
            can_cap=vllm.__version_tuple__[:2] >= (0, 34),
        )
        self.info = EngineInfo(
            Abilities(
                name="vllm",
                window=model.max_model_len,
                vocab_size=model.get_vocab_size(),
                max_logprobs=20 if model.max_logprobs < 0 else model.max_logprobs,
                min_temperature=0.01,  # vLLM raises lower ones to this.
                max_logit_bias=1024,  # Beyond these two, its GPU runner dies.
                max_stop_ids_with_min_tokens=128,
            ),
            Load(
                sequences=scheduler.max_num_seqs * len(self._ranks),
                prefill_tokens=4 * scheduler.max_num_batched_tokens * len(self._ranks),
                reserved_tokens=math.inf,
            ),
            build=f"vllm {vllm.__version__} {model.dtype} {model.quantization}",
            device=config.device_config.device_type,
            dtype=str(model.dtype).removeprefix("torch."),
        )

    @property
    def dead(self) -> bool:
        return bool(self._llm.errored)

    @property
    def stalled_for(self) -> float:
        return max(rank.stalled_for for rank in self._ranks)

    async def check(self, sampling: Sampling) -> None:
        sampling = await self._prepared(sampling)
        config, constraint = self._llm.vllm_config, sampling.constraint
        verify = partial(
            SamplingParams(**sampling_params(sampling, max(sampling.min_tokens, 1), None)).verify,
            config.model_config,
            config.speculative_config,
            config.structured_outputs_config,
            self._llm.tokenizer,
        )
        try:
            if constraint:
                await asyncio.to_thread(verify)
            else:
                verify()
        except (VLLMClientError, ValueError) as error:
            if constraint:
                raise invalid(constraint.field, f"is not usable: {first_line(error)}") from None
            raise self._failure(error) from None

    def generate(
        self, ids: list[int], sampling: Sampling, max_tokens: int, seed: int | None
    ) -> AsyncGenerator[Step]:
        if sampling.constraint:
            return self._constrained(ids, sampling, sampling.constraint, max_tokens, seed)
        return self._run(
            ids, sampling_params(sampling, max_tokens, seed), sampling.cache_salt, _step
        )

    async def score(self, ids: list[int], start: int, top_k: int, salt: str | None) -> Scores:
        async def submit(prompt: list[int], params: dict[str, Any]) -> Any:
            return [output async for output in self._run(prompt, params, salt, lambda raw: raw)][-1]

        return await self._scorer.score(submit, ids, start, top_k)

    def close(self) -> None:
        try:
            self._llm.shutdown(timeout=2)
        finally:
            self._children.kill()

    async def _constrained(
        self,
        ids: list[int],
        sampling: Sampling,
        constraint: Constraint,
        max_tokens: int,
        seed: int | None,
    ) -> AsyncGenerator[Step]:
        params = sampling_params(await self._prepared(sampling), max_tokens, seed)
        # vLLM takes its "raw" logprobs after the constraint's mask, so the tokens are scored apart.
        top_k, salt = params.pop("logprobs"), sampling.cache_salt
        generated: list[int] = []
        async with aclosing(self._run(ids, params, salt, _step)) as steps:
            async for tokens, cached in steps:
                if not tokens:  # vLLM has given up on the grammar.
                    raise dead_end(constraint)
                start = len(ids) + len(generated)
                generated += [token.id for token in tokens]
                if self._uses_llguidance:
                    # At a dead end it forces an EOS, as if the constraint had been met.
                    await self._grammars.check_ending(constraint, generated)
                if top_k is not None:
                    rows, _ = await self.score(ids + generated, start, max(top_k, 1), salt)
                    tokens = rows[: len(tokens)].narrowed(top_k).tokens()
                yield Step(tokens, cached)

    async def _prepared(self, sampling: Sampling) -> Sampling:
        """vLLM's own check does not build a grammar, so some would fail after the 200."""
        if sampling.constraint and self._uses_llguidance:
            return replace(sampling, constraint=await self._grammars.as_lark(sampling.constraint))
        return sampling

    async def _run(
        self, ids: list[int], params: dict[str, Any], salt: str | None, read: Callable[[Any], T]
    ) -> AsyncGenerator[T]:
        prompt = tokens_input(ids, cache_salt=salt)
        if "structured_outputs" in params:
            # vLLM checks the grammar anew for each sequence. For a prompt that is not marked as
            # rendered it does so on a thread, and not on the event loop.
            del prompt["type"]
        rank = choose_rank(ids, [rank.active for rank in self._ranks])
        outputs = self._llm.generate(
            prompt,
            SamplingParams(
                detokenize=False,
                flat_logprobs=True,
                skip_clone=True,
                output_kind=RequestOutputKind.DELTA,
                **params,
            ),
            f"completiond-{next(self._numbers)}",
            data_parallel_rank=rank if len(self._ranks) > 1 else None,
        )
        try:
            with self._ranks[rank]:
                async with aclosing(outputs):
                    async for output in outputs:
                        yield read(output)
        except VLLMError as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> CompletionError:
        if self.dead:
            return engine_died()
        if isinstance(error, VLLMClientError | ValueError):
            param = getattr(error, "parameter", None)
            return CompletionError(f"vLLM refused the request: {first_line(error)}", param=param)
        log.error("vLLM failed a sequence", exc_info=error)
        return CompletionError(
            f"vLLM failed: {first_line(error)}", status=int(getattr(error, "http_status", 500))
        )


def _step(output: Any) -> Step:
    return Step(_tokens(output.outputs[0]), output.num_cached_tokens or 0)


def _tokens(output: Any) -> list[Token]:
    flat = output.logprobs
    if flat is None:
        return [Token(token) for token in output.token_ids]
    ids, logprobs = flat.token_ids, flat.logprobs
    if not sum(logprobs) > FLOOR:
        if any(map(math.isnan, logprobs)):
            raise not_numbers()
        logprobs = [max(value, FLOOR) for value in logprobs]
    return [
        Token(
            ids[at], logprobs[at], list(zip(ids[at + 1 : end], logprobs[at + 1 : end], strict=True))
        )
        for at, end in zip(flat.start_indices, flat.end_indices, strict=True)
    ]
