"""Reads the core's outputs ahead of vLLM's output processor, and passes on only what it must see.

That processor still ends each sequence, and keeps vLLM's metrics and traces.
"""

import asyncio
from copy import copy
from typing import Any

import numpy as np
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.metrics.stats import IterationStats

from completiond.core.choices.events import Token
from completiond.engines.base import TRACE_HEADERS, Mask
from completiond.engines.vllm.collector import Batcher, Collector
from completiond.engines.vllm.compat.repair import Repair
from completiond.engines.vllm.outputs import as_tokens

_OUTPUTS = Repair("its output processor builds objects for each token that cost more than all else")
_STOPS = Repair("it neither counts nor traces a sequence that its caller ends at a stop string")
_NARROW = 24
"""So many columns of a step's logprobs become lists in one call. Wider rows are taken singly."""


class Tap:
    def __init__(self, llm: Any) -> None:
        self.collectors: dict[str, Collector] = {}
        """By the name under which a sequence is submitted."""
        self._batcher = Batcher()
        self._timestamp = 0.0
        core = "vllm.v1.engine:EngineCoreOutput"
        _OUTPUTS.find(f"{core}s.packed_logprobs")
        _OUTPUTS.find(f"{core}.new_prompt_logprobs_tensors")
        _OUTPUTS.find(f"{core}.new_sampling_mask")
        processor = _OUTPUTS.find("output_processor", llm)
        self._states = _OUTPUTS.find("request_states", processor)
        self._count = _OUTPUTS.find("_update_stats_from_output", processor)
        self._add = _OUTPUTS.find("add_request", processor)
        self._process = _OUTPUTS.find("process_outputs", processor)
        self._processor, self._loggers = processor, _STOPS.find("logger_manager", llm)
        self._first_rank = _STOPS.find("engine_core.engine_ranks_managed", llm)[0]
        for name in ("external_req_ids", "_update_stats_from_finished", "do_tracing"):
            _STOPS.find(name, processor)
        processor.add_request, processor.process_outputs = self._add_request, self._process_outputs

    async def hand_over(self) -> None:
        """Let each sequence's reader take the tokens that are being held."""
        for collector in self.collectors.values():
            if collector.ids:
                collector.wake()
        await asyncio.sleep(0)

    def count_as_stopped(self, name: str, rank: int) -> None:
        """Call this before aborting the sequence. `rank` counts from this server's first."""
        processor, stats = self._processor, IterationStats()
        for internal in processor.external_req_ids.get(name, ()):
            state = self._states[internal]
            processor._update_stats_from_finished(state, FinishReason.STOP, stats)
            if processor.tracing_enabled:
                last = EngineCoreOutput(internal, [], trace_headers=TRACE_HEADERS.get())
                processor.do_tracing(last, state, stats)
        self._loggers.record(None, stats, engine_idx=self._first_rank + rank)

    def _add_request(self, request: Any, prompt: Any, parent: Any, index: int, _: Any) -> None:
        """To the processor, a sequence wants no logprobs, and no output before its last."""
        bare, params = copy(request), copy(request.sampling_params)
        params.logprobs = params.prompt_logprobs = params.logprob_token_ids = None
        params.output_kind = RequestOutputKind.FINAL_ONLY
        bare.sampling_params = params
        self._add(bare, prompt, parent, index, self.collectors[request.external_req_id])

    def _process_outputs(
        self,
        outputs: list[Any],
        timestamp: float,
        stats: Any,
        packed_logprobs: Any = None,
        first_output_idx: int = 0,
        **options: Any,
    ) -> Any:
        """vLLM calls this for each slice of a step's outputs."""
        states, batcher, passed = self._states, self._batcher, []
        if timestamp != self._timestamp:
            self._timestamp = timestamp
            batcher.begin_step(len(states))
        tokens: list[Token] = []
        if packed := packed_logprobs:
            starts = packed.cu_num_generated_tokens
            first, after = starts[first_output_idx], first_output_idx + len(outputs)
            span = slice(first, starts[after] if after < len(starts) else None)
            tokens = as_tokens(packed[0][span, :_NARROW], packed[1][span, :_NARROW])
        for index, output in enumerate(outputs, first_output_idx):
            if (state := states.get(output.request_id)) is None:
                continue  # It has been aborted.
            collector, ids = state.queue, output.new_token_ids
            ends = output.finish_reason is not None
            if width := collector.width:
                if packed and width <= _NARROW and not ends:
                    at = starts[index] - first
                    collector.tokens += tokens[at : at + len(ids)]
                elif rows := packed and packed.slice_request(index, len(ids)):
                    collector.tokens += as_tokens(rows[0][:, :width], rows[1][:, :width])
                    collector.last_rows = rows if ends else ()
            if masks := output.new_sampling_mask:
                output.new_sampling_mask = None
                if collector.masks is not None:
                    collector.masks += _each_mask(masks)
            if ends or state.is_prefilling:
                collector.ids += ids
                collector.prompt_rows = output.new_prompt_logprobs_tensors or ()
                output.new_prompt_logprobs_tensors = None
                passed.append((output, state))
            else:
                self._count(state, output, timestamp, stats)
                batcher.add(collector, ids)
        result = self._process([output for output, _ in passed], timestamp, stats, **options)
        for _, state in passed:
            state.queue.cached = state.num_cached_tokens or 0
            state.queue.wake()
        batcher.end_step()
        return result


def _each_mask(masks: Any) -> list[Mask]:
    """As copies, since vLLM's arrays are views of a whole message."""
    borders = () if masks.offsets is None else masks.offsets[1:-1]
    return np.split(masks.token_ids.astype(np.int32), borders)
