"""AsyncLLM, in our process tree, behind the engine protocol."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import vllm
from numpy.typing import NDArray
from vllm import envs
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from completiond.core.constraint import Constraint
from completiond.core.errors import CompletionError, first_line, invalid
from completiond.core.options import EngineLimits
from completiond.core.plan import CacheNamespace, Opening, Sampling
from completiond.core.tokenizer import Tokenizer
from completiond.engines.base import (
    AT_ONCE,
    Adapter,
    Delivery,
    EngineInfo,
    GenerateRequest,
    Load,
    NamedScores,
    ScoreRequest,
    Scores,
    Step,
    engine_died,
)
from completiond.engines.children import Children
from completiond.engines.grammar import Grammars, dead_end
from completiond.engines.progress import Progress
from completiond.engines.sampling.guard import guarded
from completiond.engines.vllm import probes
from completiond.engines.vllm.adapters import Adapters, must_stay_resident
from completiond.engines.vllm.collector import Collector
from completiond.engines.vllm.compat import server
from completiond.engines.vllm.compat.tap import Tap
from completiond.engines.vllm.control import VllmControl
from completiond.engines.vllm.outputs import named_scores, scoring_pass, step
from completiond.engines.vllm.params import MAX_STOP_IDS, sampling_params
from completiond.engines.vllm.processors import (
    check_without_processor,
    logits_processors,
    why_no_processor,
)
from completiond.engines.vllm.ranks import choose_rank
from completiond.engines.vllm.scoring import Pass, score

log = logging.getLogger(__name__)
T = TypeVar("T")
_WHOLE_VOCABULARY = (
    "With `max_logprobs` -1, vLLM keeps GPU memory free for logprobs of the whole vocabulary: an "
    "estimated 17 GB for 152,000 tokens. Trainers need 100"
)


class _Heartbeat(StatLoggerBase):  # type: ignore[misc]
    """vLLM reports statistics after every step, also in the middle of a long prefill."""

    def __init__(self, ranks: list[Progress], vllm_config: Any, engine_index: int = 0) -> None:
        self._progress = ranks[engine_index % len(ranks)]

    def record(self, *_: Any, **__: Any) -> None:
        self._progress.beat()

    def log_engine_initialized(self) -> None:
        pass


def engine_config(arguments: Any) -> Any:
    """In this context vLLM picks a server's batch sizes, which are larger than a script's."""
    server.reload_by_layer_on_a_cpu()
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


class VllmEngine:
    def __init__(
        self, arguments: Any, config: Any, tokenizer: Tokenizer, stall_timeout: float
    ) -> None:
        parallel, device = config.parallel_config, config.device_config.device_type
        ranks = 1 if parallel.local_engines_only else parallel.data_parallel_size
        self._ranks = [Progress() for _ in range(ranks)]
        # vLLM watches only this node's processes, so a lost node can show as nothing but silence.
        several_nodes = parallel.nnodes > 1 or parallel.data_parallel_size_local < ranks
        self._longest_silence = stall_timeout if several_nodes else math.inf
        outputs, size = config.structured_outputs_config, config.model_config.get_vocab_size()
        self._grammars = Grammars(tokenizer, size)
        self._checks_grammars = outputs.backend == "guidance"
        overhangs = len(tokenizer.vocabulary.bytes) > size
        if self._checks_grammars and overhangs:
            log.warning("Constraints use xgrammar, since the tokenizer is larger than the model")
            outputs.backend, outputs.disable_any_whitespace = "xgrammar", True
        self._uses_llguidance = outputs.backend == "guidance"
        self._why_no_processor = why_no_processor(config)
        config.model_config.logits_processors = logits_processors(config) or None
        if self._why_no_processor:
            log.warning("Samplers that vLLM lacks are not available %s", self._why_no_processor)
        self._has_masks = config.model_config.return_sampling_mask
        self._has_stock_worker = arguments.worker_cls == "auto"
        server.check_requests()
        resident = must_stay_resident(arguments)
        self._children = Children()
        self._llm = AsyncLLM.from_vllm_config(
            config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[partial(_Heartbeat, self._ranks)],
            enable_log_requests=arguments.enable_log_requests,
        )
        try:
            self._children.adopt(server.process_ids(self._llm))
            server.drop_impossible_eos(self._llm, size)
            server.allow_any_sampling(self._llm)
            self._tap = Tap(self._llm)
            self.control = VllmControl(self._llm, self._tap, self._ranks)
            self._adapters = Adapters(self._llm, resident=resident)
        except BaseException:
            self.close()
            raise
        self._numbers = count()
        self._last_checked: tuple[Sampling, Opening] | None = None
        model, scheduler = config.model_config, config.scheduler_config
        self._processed = processed = model.logprobs_mode == "processed_logprobs"
        deterministic = bool(envs.VLLM_BATCH_INVARIANT) and device != "cpu"
        if model.max_logprobs < 0:
            log.warning(_WHOLE_VOCABULARY)
        self.info = EngineInfo(
            EngineLimits(
                name="vllm",
                # Then only prompt logprobs are raw, and vLLM needs room for a token after them.
                window=model.max_model_len - 1 if processed else model.max_model_len,
                vocab_size=size,
                max_logprobs=size if model.max_logprobs < 0 else model.max_logprobs,
                logprobs_modes=[model.logprobs_mode],
                max_logprob_token_ids=128,
                min_temperature=0.01,  # vLLM raises lower ones to this.
                max_logit_bias=1024,  # Beyond these two, its GPU runner dies.
                max_stop_ids_with_min_tokens=MAX_STOP_IDS,
                no_summaries=self._why_no_processor or "",
                summary_window=model.max_model_len - 1,
            ),
            Load(
                sequences=scheduler.max_num_seqs * len(self._ranks),
                # Two steps can be under way at once. More than one behind them only delays others.
                prefill_tokens=3 * scheduler.max_num_batched_tokens * len(self._ranks),
            ),
            build=f"vllm {vllm.__version__} {model.dtype} {model.quantization}"
            + (" batch-invariant" if deterministic else ""),
            device=device,
            dtype=str(model.dtype).removeprefix("torch."),
            deterministic=deterministic,
        )

    @property
    def dead(self) -> bool:
        lost = self._llm.errored or self.control.broken
        return bool(lost) or self.stalled_for > self._longest_silence

    @property
    def stalled_for(self) -> float:
        return max(rank.stalled_for for rank in self._ranks)

    async def start(self) -> None:
        await probes.try_paths(self, has_masks=self._has_masks, strict=self._has_stock_worker)
        if self.info.deterministic and not await probes.is_deterministic(self):
            log.warning(
                "Logprobs vary with the batch despite VLLM_BATCH_INVARIANT, so seeds may too"
            )
            self.info = replace(self.info, deterministic=False)

    async def check(self, sampling: Sampling, opening: Opening) -> None:
        # A client's requests mostly sample alike. A grammar may have left its cache since.
        if sampling.constraint or (sampling, opening) != self._last_checked:
            await self._check(sampling, opening)
            self._last_checked = sampling, opening

    async def _check(self, sampling: Sampling, opening: Opening) -> None:
        if sampling.constraint and sampling.logprob_token_ids and not sampling.processed_logprobs:
            raise invalid(
                "logprob_token_ids",
                f"cannot be combined with `{sampling.constraint.field}` on the vllm engine.",
            )
        if sampling.constraint and sampling.constraint.prefix and not self._uses_llguidance:
            raise invalid(
                "token_healing",
                f"with `{sampling.constraint.field}` needs llguidance, which vLLM is not using.",
            )
        sampling = await self._prepared(sampling)
        constraint = sampling.constraint
        try:
            await self._verified(self._params(sampling, opening, max(sampling.min_tokens, 1), None))
        except (VLLMClientError, ValueError) as error:
            if constraint:
                raise invalid(constraint.field, f"is not usable: {first_line(error)}") from None
            raise self._failure(error) from None

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Step]:
        ids, namespace, sampling, max_tokens, seed, opening, delivery = request
        if sampling.constraint:
            return self._constrained(request, sampling.constraint)
        params = self._params(sampling, opening, max_tokens, seed)
        steps = self._run(
            ids, namespace, params, partial(step, sampling), delivery, sampling.returns_mask
        )
        return guarded(steps, request)

    async def score(self, request: ScoreRequest) -> Scores:
        async def submit(ids: list[int], params: dict[str, Any]) -> Pass:
            (only,) = [
                each async for each in self._run(ids, request.namespace, params, scoring_pass)
            ]
            return only

        return await score(submit, request, can_force=not self._processed)

    async def score_named(
        self, ids: list[int], namespace: CacheNamespace, start: int, named: NDArray[np.int64]
    ) -> NamedScores:
        params: dict[str, Any] = {
            "max_tokens": 1,
            "temperature": 0.0,
            "skip_reading_prefix_cache": False,
        }
        params |= {"prompt_logprob_start": start, "prompt_logprob_token_ids": named}
        (only,) = [each async for each in self._run(ids, namespace, params, named_scores)]
        return only

    async def add_adapter(self, adapter: Adapter) -> None:
        await self._adapters.add(adapter)

    async def remove_adapter(self, digest: str) -> None:
        await self._adapters.remove(digest)

    def close(self) -> None:
        self._grammars.close()
        try:
            self._llm.shutdown(timeout=2)
        finally:
            self._children.kill()

    async def _constrained(
        self, request: GenerateRequest, constraint: Constraint
    ) -> AsyncGenerator[Step]:
        ids, namespace, sampling, max_tokens, seed, opening, _ = request
        params = self._params(await self._prepared(sampling), opening, max_tokens, seed)
        # vLLM takes its "raw" logprobs after the constraint's mask, so the tokens are scored apart.
        top_k = None if sampling.processed_logprobs else params.pop("logprobs")
        read = partial(step, sampling)
        generated: list[int] = []
        follower = await self._grammars.follower(constraint) if self._uses_llguidance else None
        run = self._run(ids, namespace, params, read, AT_ONCE, sampling.returns_mask)
        async with aclosing(guarded(run, request)) as steps:
            async for tokens, cached, masks in steps:
                if not tokens:  # vLLM has given up on the grammar.
                    raise dead_end(constraint)
                start = len(ids) + len(generated)
                generated += [token.id for token in tokens]
                if follower:
                    # vLLM does not bound a mask's time, and at a dead end it forces an EOS.
                    await follower.follow([token.id for token in tokens])
                if top_k is not None:
                    end = start + len(tokens) - 1
                    wanted = ScoreRequest(ids + generated, namespace, start, end, max(top_k, 1))
                    *scored, last = (await self.score(wanted)).rows.narrowed(top_k).tokens()
                    tokens = [*scored, last._replace(ends=tokens[-1].ends)]
                yield Step(tokens, cached, masks)

    def _params(
        self, sampling: Sampling, opening: Opening, max_tokens: int, seed: int | None
    ) -> dict[str, Any]:
        if self._why_no_processor:
            check_without_processor(sampling, opening, self._why_no_processor)
        return sampling_params(
            sampling, opening, max_tokens, seed, processor=not self._why_no_processor
        )

    async def _prepared(self, sampling: Sampling) -> Sampling:
        """vLLM's own check does not build a grammar, so some would fail after the 200."""
        if sampling.constraint and self._checks_grammars:
            lark = await self._grammars.as_lark(sampling.constraint)
            if self._uses_llguidance:
                return replace(sampling, constraint=lark)
        return sampling

    async def _verified(self, params: dict[str, Any]) -> Any:
        made = server.VerifiedParams(detokenize=False, skip_clone=True, **params)
        config, tokenizer = self._llm.vllm_config, self._llm.tokenizer
        parts = config.model_config, config.speculative_config, config.structured_outputs_config
        verify = partial(SamplingParams.verify, made, *parts, tokenizer)
        if made.structured_outputs:
            await asyncio.to_thread(verify)
        else:
            verify()
        return made

    async def _run(
        self,
        ids: list[int],
        namespace: CacheNamespace,
        params: dict[str, Any],
        read: Callable[[Collector], T],
        delivery: Delivery = AT_ONCE,
        wants_masks: bool = False,
    ) -> AsyncGenerator[T]:
        """Run one sequence, and `read` its collector each time that it is ready."""
        salt = self.control.salt + (namespace.salt or "") or None
        rank = choose_rank(ids, [rank.active for rank in self._ranks])
        top_k = len(params.get("logprob_token_ids") or ()) or params.get("logprobs")
        name = f"completiond-{next(self._numbers)}"
        collector = Collector(delivery, 0 if top_k is None else 1 + top_k, wants_masks=wants_masks)
        self._tap.collectors[name] = collector
        try:
            with self._ranks[rank]:
                await self._llm.add_request(
                    name,
                    tokens_input(ids, cache_salt=salt),
                    await self._verified(params),
                    lora_request=self._adapters.request(namespace.adapter),
                    data_parallel_rank=rank if len(self._ranks) > 1 else None,
                    # With a `reasoning_parser`, a constraint would wait for the end of reasoning.
                    reasoning_ended=True,
                )
                ended = False
                while not ended:
                    await collector.ready
                    ended = collector.final is not None
                    yield read(collector)
        except CompletionError:
            raise
        except Exception as error:
            raise self._failure(error) from None
        finally:
            del self._tap.collectors[name]
            if collector.final is None and not self._llm.errored:
                await self._llm.abort(name)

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
