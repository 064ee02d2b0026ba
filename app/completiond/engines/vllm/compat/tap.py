"""Reads the core's outputs in place of vLLM's output processor.

That processor still holds each sequence's state, for aborts and for vLLM's metrics and traces.
"""

import asyncio
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.output_processor import OutputProcessorOutput
from vllm.v1.metrics.stats import IterationStats

from completiond.core.choices.events import Token
from completiond.engines.base import TRACE_HEADERS, Mask
from completiond.engines.vllm.collector import Batcher
from completiond.engines.vllm.compat.repair import Repair
from completiond.engines.vllm.outputs import as_tokens

_OUTPUTS = Repair("its output processor builds objects for each token that cost more than all else")
_STOPS = Repair("it neither counts nor traces a sequence that its caller ends at a stop string")
_NOTHING = OutputProcessorOutput(request_outputs=[], reqs_to_abort=[])
_NARROW = 24
"""So many columns of a step's logprobs become lists in one call. Wider rows are taken singly."""


class Tap:
    def __init__(self, llm: Any) -> None:
        self._batcher = Batcher()
        self._timestamp = 0.0
        core = "vllm.v1.engine:EngineCoreOutput"
        _OUTPUTS.find(f"{core}s.packed_logprobs")
        for name in (
            "new_prompt_logprobs_tensors",
            "prompt_token_id_logprobs",
            "new_sampling_mask",
        ):
            _OUTPUTS.find(f"{core}.{name}")
        processor = _OUTPUTS.find("output_processor", llm)
        self._states = _OUTPUTS.find("request_states", processor)
        self._count = _OUTPUTS.find("_update_stats_from_output", processor)
        self._forget = _OUTPUTS.find("_finish_request", processor)
        self._processor, self._loggers = processor, _STOPS.find("logger_manager", llm)
        self._first_rank = _STOPS.find("engine_core.engine_ranks_managed", llm)[0]
        for name in ("process_outputs", "_update_stats_from_finished", "do_tracing"):
            _OUTPUTS.find(name, processor)
        processor.process_outputs = self._process_outputs

    async def hand_over(self) -> None:
        """Let each sequence's reader take the tokens that are being held."""
        for state in self._states.values():
            if state.queue.ids:
                state.queue.wake()
        await asyncio.sleep(0)

    def count_as_stopped(self, name: str, rank: int) -> None:
        """Call this before aborting the sequence. `rank` counts from this server's first."""
        if state := self._states.get(name):
            last = EngineCoreOutput(name, [], trace_headers=TRACE_HEADERS.get())
            last.finish_reason = FinishReason.STOP
            self._count_ending(state, last, stats := IterationStats())
            self._loggers.record(None, stats, engine_idx=self._first_rank + rank)

    def _count_ending(self, state: Any, last: Any, stats: Any) -> None:
        self._processor._update_stats_from_finished(state, last.finish_reason, stats)
        if self._processor.tracing_enabled:
            self._processor.do_tracing(last, state, stats)

    def _process_outputs(
        self,
        outputs: list[Any],
        timestamp: float,
        stats: Any,
        packed_logprobs: Any = None,
        first_output_idx: int = 0,
        **_: Any,
    ) -> Any:
        """vLLM calls this for each slice of a step's outputs."""
        states, batcher = self._states, self._batcher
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
            if output.error is not None:
                self._forget(state)
                collector.put(output.error.to_exception())
                continue
            self._count(state, output, timestamp, stats)
            if width := collector.width:
                if packed and width <= _NARROW and not collector.scores:
                    at = starts[index] - first
                    collector.tokens += tokens[at : at + len(ids)]
                elif rows := packed and packed.slice_request(index, len(ids)):
                    if collector.scores:
                        collector.rows = rows
                    else:
                        collector.tokens += as_tokens(rows[0][:, :width], rows[1][:, :width])
            if collector.masks is not None and (masks := output.new_sampling_mask):
                collector.masks += _each_mask(masks)
            if not (state.is_prefilling or output.finish_reason is not None):
                batcher.add(collector, ids)
                continue
            if state.is_prefilling:
                state.observe_prefill(output)
                state.is_prefilling, collector.cached = False, state.num_cached_tokens or 0
            if output.finish_reason is not None:
                self._forget(state)
                self._count_ending(state, output, stats)
                collector.final = output
            collector.ids += ids
            collector.wake()
        batcher.end_step()
        return _NOTHING


def _each_mask(masks: Any) -> list[Mask]:
    """As copies, since vLLM's arrays are views of a whole message."""
    borders = () if masks.offsets is None else masks.offsets[1:-1]
    return np.split(masks.token_ids.astype(np.int32), borders)
