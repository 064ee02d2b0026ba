"""Reads a part of a weight transfer as vLLM's workers will."""

from typing import Any

from completiond.engines.vllm.compat.repair import Repair

_BACKENDS = Repair("a worker that is given a bad part gives up the whole update").find(
    "vllm.distributed.weight_transfer.factory:WeightTransferEngineFactory._registry"
)


def check_part(backend: str, part: dict[str, Any]) -> None:
    """Raises as the back end would. One that only the workers know cannot be checked here."""
    if load := _BACKENDS.get(backend):
        load().update_info_cls(**part)
