"""Gives vLLM's core our sequences, whose parameters are checked once for all that share them."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from typing import Any

import zmq
from vllm.inputs import tokens_input
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.exceptions import EngineDeadError

from completiond.engines.vllm.collector import Collector
from completiond.engines.vllm.compat.repair import Repair
from completiond.engines.vllm.compat.server import Params

_CHECKS = Repair("it checks and copies each sequence's parameters anew, a grammar on the loop too")
_EOS = Repair("it asks the tokenizer for the EOS at every check")
_SENDING = Repair("it makes a future for each message, though its socket never has to wait")
_MORE = int(zmq.SNDMORE)


class _Sent:
    def __await__(self) -> Iterator[None]:
        return iter(())


class Inlet:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._unsent: list[tuple[Any, ...]] = []
        for name in ("_add_request", "_run_output_handler", "_dp_lora_manager.ensure_loaded"):
            _CHECKS.find(name, llm)
        self._process = _CHECKS.find("input_processor.process_inputs", llm)
        eos = _EOS.find("renderer.get_eos_token_id", llm)()
        llm.renderer.get_eos_token_id = lambda: eos
        for name in ("_send_input_message", "input_socket", "ensure_alive"):
            _SENDING.find(name, llm.engine_core)
        llm.engine_core._send_input_message = self._send

    def checked(self, fields: dict[str, Any], ids: list[int]) -> Params:
        """As vLLM would send them on with this prompt, EOS ids added. Any thread may call it."""
        given = Params(detokenize=False, skip_clone=True, **fields)
        params: Params = self._process("", tokens_input(ids), given, ("generate",)).sampling_params
        return params

    async def add(
        self,
        name: str,
        ids: list[int],
        params: Params,
        collector: Collector,
        *,
        adapter: Any,
        salt: str | None,
        rank: int | None,
        trace: Mapping[str, str] | None,
    ) -> None:
        """No other sequence, on any server, may have the name. Our validation has seen the ids."""
        llm = self._llm
        if llm.errored:
            raise EngineDeadError
        request = EngineCoreRequest(
            request_id=name,
            external_req_id=name,
            prompt_token_ids=ids,
            mm_features=None,
            sampling_params=params,
            pooling_params=None,
            arrival_time=time.time(),
            lora_request=adapter,
            cache_salt=salt,
            data_parallel_rank=rank,
            trace_headers=trace,
            # With a `reasoning_parser`, a constraint would wait for the end of reasoning.
            reasoning_ended=True,
        )
        if adapter:
            await llm._dp_lora_manager.ensure_loaded(adapter)
        llm._run_output_handler()
        await llm._add_request(request, None, None, 0, collector)

    def _send(self, message: tuple[Any, ...], engine: bytes) -> _Sent:
        """The messages of one turn of the loop leave together, so that they can share a step."""
        self._llm.engine_core.ensure_alive()
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append((engine, *message))
        return _Sent()

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        socket = self._llm.engine_core.input_socket
        for *parts, last in () if socket.closed else messages:
            for part in parts:
                zmq.Socket.send(socket, part, _MORE, copy=False)
            zmq.Socket.send(socket, last, copy=False)
