"""One sequence's way through AsyncLLM, from its parameters to its end."""

import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from itertools import count
from typing import Any, TypeVar

from vllm.exceptions import VLLMClientError

from completiond.core.errors import CompletionError, first_line, invalid
from completiond.core.planning.plan import CacheNamespace
from completiond.engines.base import AT_ONCE, TRACE_HEADERS, Delivery, engine_died
from completiond.engines.progress import Progress
from completiond.engines.vllm.adapters import Adapters
from completiond.engines.vllm.collector import Collector
from completiond.engines.vllm.compat.inlet import Inlet
from completiond.engines.vllm.compat.server import Params
from completiond.engines.vllm.compat.tap import Tap
from completiond.engines.vllm.control import VllmControl
from completiond.engines.vllm.ranks import choose_rank

log = logging.getLogger(__name__)
T = TypeVar("T")


class Sequences:
    def __init__(self, llm: Any, ranks: Sequence[Progress], adapters: Adapters) -> None:
        self._llm, self._ranks, self._adapters = llm, ranks, adapters
        self._inlet, self._tap = Inlet(llm), Tap(llm)
        self.control = VllmControl(llm, self._tap, ranks)
        self._traces = bool(llm.vllm_config.observability_config.otlp_traces_endpoint)
        self._names = map(f"{secrets.token_hex(6)}-{{}}".format, count())

    def verified(
        self, fields: dict[str, Any], blamed: str | None = None, ids: list[int] | None = None
    ) -> Params:
        """A grammar's check is slow, so call it on a thread, with that field as `blamed`.

        Fields that score a prompt need its `ids`. Others suit any prompt.
        """
        try:
            return self._inlet.checked(fields, ids or [0])
        except (VLLMClientError, ValueError) as error:
            if blamed:
                raise invalid(blamed, f"is not usable: {first_line(error)}") from None
            raise self._failure(error) from None

    async def run(
        self,
        ids: list[int],
        namespace: CacheNamespace,
        params: Params,
        read: Callable[[Collector], T],
        delivery: Delivery = AT_ONCE,
        *,
        wants_masks: bool = False,
        scores: bool = False,
    ) -> AsyncGenerator[T]:
        """Run one sequence, and `read` its collector each time that it is ready."""
        salt = self.control.salt + (namespace.salt or "") or None
        is_parallel = len(self._ranks) > 1
        rank = choose_rank(ids, [rank.active for rank in self._ranks]) if is_parallel else 0
        top_k = len(params.logprob_token_ids or ()) or params.logprobs
        width = 0 if top_k is None else 1 + top_k
        collector = Collector(delivery, width, wants_masks=wants_masks, scores=scores)
        name = next(self._names)
        try:
            with self._ranks[rank]:
                await self._inlet.add(
                    name,
                    ids,
                    params,
                    collector,
                    adapter=self._adapters.request(namespace.adapter),
                    salt=salt,
                    rank=rank if is_parallel else None,
                    trace=TRACE_HEADERS.get() if self._traces else None,
                )
                ended = False
                while not ended:
                    await collector.ready
                    ended = collector.final is not None
                    yield read(collector)
        except GeneratorExit:  # Its reader has all that it wants, as after a stop string.
            if collector.final is None:
                self._tap.count_as_stopped(name, rank)
            raise
        except CompletionError:
            raise
        except Exception as error:
            raise self._failure(error) from None
        finally:
            if collector.final is None and not self._llm.errored:
                await self._llm.abort(name)

    def _failure(self, error: Exception) -> CompletionError:
        if self._llm.errored or self.control.broken:
            return engine_died()
        if isinstance(error, VLLMClientError | ValueError):
            param = getattr(error, "parameter", None)
            return CompletionError(f"vLLM refused the request: {first_line(error)}", param=param)
        log.error("vLLM failed a sequence", exc_info=error)
        return CompletionError(
            f"vLLM failed: {first_line(error)}", status=int(getattr(error, "http_status", 500))
        )
