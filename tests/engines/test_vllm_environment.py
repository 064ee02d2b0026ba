"""The variables that vLLM starts in, on hosts that these tests can only imitate."""

import os
import sys
import sysconfig
from types import SimpleNamespace

import pytest

from completiond import StartupError
from completiond.engines.vllm.startup.environment import prepare_environment


@pytest.fixture
def prepare(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})

    def prepared(options=(), seeded=True, deterministic=False):
        prepare_environment(dict(options), seeded=seeded, deterministic=deterministic)
        return os.environ

    return prepared


@pytest.mark.parametrize(
    ("has_nvcc", "seeded", "expected"),
    [(False, False, "0"), (True, True, "0"), (True, False, None)],
)
def test_flashinfers_sampler_is_compiled_only_if_it_can_be_and_would_be_used(
    prepare, tmp_path, has_nvcc, seeded, expected
):
    if has_nvcc:
        (tmp_path / "nvcc").touch(mode=0o755)
    environment = prepare(seeded=seeded)
    assert environment.get("VLLM_USE_FLASHINFER_SAMPLER") == expected
    assert environment["PATH"] == f"{tmp_path}{os.pathsep}{sysconfig.get_path('scripts')}"


def test_deterministic_turns_on_batch_invariance_on_a_gpu(prepare, monkeypatch):
    gpu = SimpleNamespace(current_platform=SimpleNamespace(is_cpu=lambda: False))
    monkeypatch.setitem(sys.modules, "vllm.platforms", gpu)
    assert prepare(deterministic=True)["VLLM_BATCH_INVARIANT"] == "1"


def test_links_stay_on_loopback_on_one_node_only(prepare):
    assert "VLLM_HOST_IP" not in prepare({"nnodes": 2})
    assert prepare()["VLLM_HOST_IP"] == "127.0.0.1"


@pytest.mark.parametrize("name", ["weight_transfer_config", "weight_transfer_config.backend"])
def test_only_nccl_leaves_loopback_for_a_trainer(prepare, name):
    environment = prepare({name: "nccl"})
    assert "NCCL_SOCKET_IFNAME" not in environment
    assert (environment["VLLM_HOST_IP"], environment["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
    assert prepare()["NCCL_SOCKET_IFNAME"] == "lo"


def test_a_missing_ray_is_named(prepare):
    with pytest.raises(StartupError, match="pip install ray"):
        prepare({"distributed_executor_backend": "ray"})
