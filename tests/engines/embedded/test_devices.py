"""What the embedded engine does for CUDA, as far as a CPU can show it."""

import pytest
import torch

import completiond
from completiond.engines.embedded.cpu import program
from completiond.engines.embedded.forward import attention
from completiond.engines.embedded.loading.model import LoadedModel


@pytest.fixture
def model(tiny_model, monkeypatch):
    monkeypatch.setattr(program, "AVAILABLE", False)
    with completiond.Model(tiny_model, engine="embedded") as opened:
        yield opened


def fail(*_, **__):
    raise RuntimeError("CUDA error")


def test_cudnn_is_off_during_a_step_only(model, monkeypatch):
    enabled, stock = [], attention.scaled_dot_product_attention

    def spy(*arguments, **options):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return stock(*arguments, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", spy)
    model.complete("a", max_tokens=1)
    assert set(enabled) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_failed_step_fails_only_its_requests(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(attention, "scaled_dot_product_attention", fail)
        with pytest.raises(completiond.CompletionError, match="The engine failed"):
            model.complete("a")
    assert model.complete("a", ignore_eos=True).usage.completion_tokens == 16


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_device_that_fails_every_call_is_a_dead_engine(model, monkeypatch):
    monkeypatch.setattr(LoadedModel, "forward", fail)
    monkeypatch.setattr(LoadedModel, "_row", fail)
    with pytest.raises(completiond.CompletionError, match="has died"):
        model.complete("a")
    assert model._service.condition == "dead"


def test_it_is_not_deterministic_and_says_so(model, tiny_model, caplog):
    assert not model._service.model.engine.info.deterministic
    with pytest.raises(completiond.StartupError, match="`deterministic` is set"):
        completiond.Model(tiny_model, engine="embedded", deterministic=True)
    assert "will vary with the batch: the kernels need a CPU" in caplog.text
