"""Reads a part of a weight transfer as vLLM's workers will, on all versions."""

from typing import Any

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

_BACKENDS = WeightTransferEngineFactory._registry


def check_part(backend: str, part: dict[str, Any]) -> None:
    """Raises as the back end would. One that only the workers know cannot be checked here."""
    if load := _BACKENDS.get(backend):
        load().update_info_cls(**part)
