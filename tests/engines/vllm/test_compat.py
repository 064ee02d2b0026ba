"""A release of vLLM that moves what a repair touches stops the start, and says why."""

from types import SimpleNamespace

import pytest
import vllm
from vllm.sampling_params import SamplingParams

from completiond import StartupError
from completiond.engines.vllm.compat import server
from completiond.engines.vllm.compat.repair import SUPPORTED, check_release
from tests.support.servers import ROOT

pytestmark = pytest.mark.vllm


def test_a_field_that_has_gone_stops_the_start(open_model, model, monkeypatch):
    monkeypatch.delattr(SamplingParams, server.BAD_WORD_IDS)
    with pytest.raises(StartupError, match=r"has no .*_bad_words_token_ids.* because its public"):
        open_model(model)


def test_an_engine_whose_processes_cannot_be_found():
    with pytest.raises(StartupError, match=r"has no engine_core\.resources.* frozen worker"):
        server.process_ids(SimpleNamespace(engine_core=None))


def test_an_older_release_is_refused(monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 35, 1))
    with pytest.raises(StartupError, match="too old"):
        check_release()


def test_the_supported_release_is_that_of_the_extra():
    major, minor = SUPPORTED
    assert f"vllm>={major}.{minor},<{major}.{minor + 1}" in (ROOT / "pyproject.toml").read_text()
