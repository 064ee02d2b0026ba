"""The environment variables that vLLM starts in."""

import os
import shutil
import sysconfig
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from completiond.core.errors import StartupError


def has_several_nodes(options: Mapping[str, Any]) -> bool:
    return not options.keys().isdisjoint(("data_parallel_address", "master_addr", "nnodes"))


def prepare_environment(options: Mapping[str, Any], *, seeded: bool, deterministic: bool) -> None:
    """Call before importing vLLM. Variables that the operator has set are left alone."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    backends = (options.get("distributed_executor_backend"), options.get("data_parallel_backend"))
    if "ray" in backends:
        if find_spec("ray") is None:
            raise StartupError(
                "Ray is not installed. Run `pip install ray` on every node, or use `nnodes`."
            )
        defaults["RAY_USAGE_STATS_ENABLED"] = "0"
    elif not has_several_nodes(options):
        # vLLM's internal links have no authentication, so on one node they stay on loopback.
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        # NCCL has one setting for all its groups, and a trainer's may reach to another host.
        if not any(name.startswith("weight_transfer_config") for name in options):
            defaults["NCCL_SOCKET_IFNAME"] = "lo"
    if not shutil.which("ninja"):
        # vLLM installs it beside Python, which is not on the PATH unless the venv is activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if seeded or not shutil.which("nvcc"):
        # FlashInfer's sampler is compiled at start with nvcc, and never samples a seeded batch.
        defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if deterministic:
        _turn_on_batch_invariance()


def _turn_on_batch_invariance() -> None:
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        raise StartupError("`deterministic` needs a GPU: vLLM is not batch-invariant on a CPU.")
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
