"""AsyncLLM, in our process tree, behind the engine protocol."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import vllm
from numpy.typing import NDArray
from vllm import envs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from completiond.core.errors import invalid
from completiond.core.planning.plan import CacheNamespace, Opening, Sampling
from completiond.core.request.constraint import Constraint
from completiond.core.request.options import EngineLimits
from completiond.core.tokens.tokenizer import Tokenizer
from completiond.engines.base import (
    Adapter,
    EngineInfo,
    GenerateRequest,
    Load,
    NamedScores,
    ScoreRequest,
    Scores,
    Step,
)
from completiond.engines.children import Children
from completiond.engines.grammar.grammars import Grammars
from completiond.engines.grammar.json_schema.compiling import schema_in
from completiond.engines.grammar.matcher import dead_end
from completiond.engines.peers import PEERS, Tally
from completiond.engines.progress import Progress
from completiond.engines.sampling.guard import guarded
from completiond.engines.vllm.adapters import Adapters
from completiond.engines.vllm.collector import Collector
from completiond.engines.vllm.compat import server
from completiond.engines.vllm.compat.loggers import Heartbeat, Prometheus
from completiond.engines.vllm.outputs import named_scores, scoring_pass, step
from completiond.engines.vllm.params import MAX_STOP_IDS, sampling_params, vllm_seed
from completiond.engines.vllm.processors import (
    check_without_processor,
    why_no_processor,
)
from completiond.engines.vllm.scoring import score
from completiond.engines.vllm.sequences import Sequences
from completiond.engines.vllm.startup import probes
from completiond.engines.vllm.startup.configuration import Configuration

log = logging.getLogger(__name__)
T = TypeVar("T")


class VllmEngine:
    def __init__(
        self,
        configuration: Configuration,
        tokenizer: Tokenizer,
        stall_timeout: float,
        link: dict[str, Any] | None = None,
    ) -> None:
        """It starts vLLM's cores, unless it is given a `link` to those of a supervisor."""
        config, self._checks_grammars, resident, logs_requests, self._is_stock = configuration
        parallel, device = config.parallel_config, config.device_config.device_type
        ranks = 1 if parallel.local_engines_only else parallel.data_parallel_size
        self._ranks = [Progress(rank) for rank in range(ranks)]
        # vLLM watches only this node's processes, so a lost node can show as nothing but silence.
        self._several_nodes = parallel.nnodes > 1 or parallel.data_parallel_size_local < ranks
        self._stall_timeout = stall_timeout
        outputs, size = config.structured_outputs_config, config.model_config.get_vocab_size()
        self._grammars = Grammars(tokenizer, size)
        self._uses_llguidance = outputs.backend == "guidance"
        self._why_no_processor = why_no_processor(config)
        self._varies = Tally("varies with the batch")
        self._has_masks = config.model_config.return_sampling_mask
        self._children = Children()
        self._llm = AsyncLLM.from_vllm_config(
            config,
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[partial(Heartbeat, self._ranks), Prometheus],
            enable_log_requests=logs_requests,
            client_addresses=link,
            client_count=PEERS.count,
            client_index=PEERS.index,
        )
        try:
            self._children.adopt(server.process_ids(self._llm))
            server.drop_impossible_eos(self._llm, size)
            server.allow_any_sampling(self._llm)
            self._adapters = Adapters(self._llm, resident=resident)
            self._sequences = Sequences(self._llm, self._ranks, self._adapters)
        except BaseException:
            self.close()
            raise
        self.control = self._sequences.control
        self._last_checked: tuple[Sampling, Opening] | None = None
        self._last_params: Any = None
        model, scheduler = config.model_config, config.scheduler_config
        self._processed = processed = model.logprobs_mode == "processed_logprobs"
        deterministic = bool(envs.VLLM_BATCH_INVARIANT) and device != "cpu"
        self._info = EngineInfo(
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
                why_no_entropy=self._why_no_processor or "",
                entropy_window=model.max_model_len - 1,
            ),
            Load(
                sequences=scheduler.max_num_seqs * len(self._ranks),
                # Two steps can be under way at once. More than one behind them only delays others.
                prefill_tokens=3 * scheduler.max_num_batched_tokens * len(self._ranks),
            ),
            build=f"vllm {vllm.__version__} {model.dtype} {model.quantization} {_device_name()}"
            + (" batch-invariant" if deterministic else ""),
            device=device,
            dtype=str(model.dtype).removeprefix("torch."),
            deterministic=deterministic,
            shares_gil=False,
        )

    @property
    def info(self) -> EngineInfo:
        return replace(self._info, deterministic=False) if self._varies.total else self._info

    @property
    def dead(self) -> bool:
        lost = self._llm.errored or self.control.broken
        return bool(lost) or (self._several_nodes and self.stalled_for > self._stall_timeout)

    @property
    def stalled_for(self) -> float:
        return max(rank.stalled_for for rank in self._ranks)

    async def start(self) -> None:
        await probes.try_paths(self, has_masks=self._has_masks, strict=self._is_stock)
        if self.info.deterministic and not PEERS.index and not await probes.is_deterministic(self):
            log.warning(
                "Logprobs differ between a lone sample, a batch and scoring. To serve all the "
                "same, set VLLM_BATCH_INVARIANT=1 in place of `deterministic`"
            )
            self._varies.own = 1

    async def check(self, sampling: Sampling, opening: Opening) -> None:
        # A client's requests mostly sample alike. A grammar may have left its cache since.
        if sampling.constraint or (sampling, opening) != self._last_checked:
            self._last_params = await self._check(sampling, opening)
            self._last_checked = sampling, opening

    async def _check(self, sampling: Sampling, opening: Opening) -> Any:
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
        fields = self._params(
            await self._prepared(sampling), opening, max(sampling.min_tokens, 1), None
        )
        if sampling.constraint:
            return await asyncio.to_thread(
                self._sequences.verified, fields, sampling.constraint.field
            )
        return self._sequences.verified(fields)

    async def first_tokens(self, constraint: Constraint) -> NDArray[np.bool_]:
        return await self._grammars.first_tokens(constraint)

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Step]:
        ids, namespace, sampling, max_tokens, seed, opening, delivery = request
        if sampling.constraint:
            return self._constrained(request, sampling.constraint)
        # What our own samplers are sent may hold the seed, so only vLLM's fields are reused.
        if (sampling, opening) == self._last_checked and not self._last_params.extra_args:
            params = copy(self._last_params)
            params.max_tokens, params.seed = max_tokens, vllm_seed(sampling, seed)
        else:
            params = self._sequences.verified(self._params(sampling, opening, max_tokens, seed))
        read = partial(step, sampling)
        steps = self._sequences.run(
            ids, namespace, params, read, delivery, wants_masks=sampling.returns_mask
        )
        return guarded(steps, request)

    async def score(self, request: ScoreRequest) -> Scores:
        submit = partial(self._one_pass, scoring_pass, request.namespace)
        return await score(submit, request, can_force=not self._processed)

    async def score_named(
        self, ids: list[int], namespace: CacheNamespace, start: int, named: NDArray[np.int64]
    ) -> NamedScores:
        fields = {"max_tokens": 1, "temperature": 0.0, "skip_reading_prefix_cache": False}
        wanted = {"prompt_logprob_start": start, "prompt_logprob_token_ids": named}
        return await self._one_pass(named_scores, namespace, ids, {**fields, **wanted})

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

    async def _one_pass(
        self,
        read: Callable[[Collector], T],
        namespace: CacheNamespace,
        ids: list[int],
        fields: dict[str, Any],
    ) -> T:
        params = self._sequences.verified(fields, ids=ids)
        run = self._sequences.run(ids, namespace, params, read, scores=True)
        (only,) = [each async for each in run]
        return only

    async def _constrained(
        self, request: GenerateRequest, constraint: Constraint
    ) -> AsyncGenerator[Step]:
        ids, namespace, sampling, max_tokens, seed, opening, _ = request
        fields = self._params(await self._prepared(sampling), opening, max_tokens, seed)
        # vLLM takes its "raw" logprobs after the constraint's mask, so the tokens are scored apart.
        top_k = None if sampling.processed_logprobs else fields.pop("logprobs")
        params = await asyncio.to_thread(self._sequences.verified, fields, constraint.field)
        read = partial(step, sampling)
        generated: list[int] = []
        follower = await self._grammars.follower(constraint) if self._uses_llguidance else None
        run = self._sequences.run(ids, namespace, params, read, wants_masks=sampling.returns_mask)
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
            if sampling.constraint.kind == "json":
                # xgrammar would pass over what was rewritten for llguidance, such as `oneOf`.
                rewritten = replace(sampling.constraint, source=schema_in(lark.source))
                return replace(sampling, constraint=rewritten)
        return sampling


def _device_name() -> str:
    """Each model of GPU has kernels of its own, which round in their own way."""
    try:
        return str(current_platform.get_device_name())
    except Exception:  # Under Ray this node may have none, and each platform raises its own error.
        return "elsewhere"
