"""A release of vLLM that moves what a repair touches stops the start, and says why."""

import re
from types import SimpleNamespace

import pytest
from vllm.sampling_params import SamplingParams

from completiond import StartupError
from completiond.engines.vllm.compat import server
from completiond.engines.vllm.compat.repair import Repair
from completiond.engines.vllm.compat.versions import NEWEST, OLDEST, RELEASE, shown
from tests.support.servers import ROOT

pytestmark = pytest.mark.vllm
MOVED = "vllm.sampling_params:SamplingParams.moved"


def test_a_field_that_has_gone_stops_the_start(open_model, model, monkeypatch):
    monkeypatch.delattr(SamplingParams, server.BAD_WORD_IDS)
    with pytest.raises(StartupError, match=r"has no .*_bad_words_token_ids.* because its public"):
        open_model(model)


def test_an_engine_whose_processes_cannot_be_found():
    with pytest.raises(StartupError, match=r"has no engine_core\.resources.* frozen worker"):
        server.process_ids(SimpleNamespace(engine_core=None))


def test_a_patch_needs_its_target_only_in_its_own_releases():
    with pytest.raises(StartupError, match=f"vLLM {shown(RELEASE)} has no {MOVED}.* because it"):
        Repair("it fails", since=RELEASE, through=RELEASE).wrap(MOVED, print)
    Repair("it failed", through=(0, 1)).wrap(MOVED, print)
    Repair("it will fail", since=(99, 0)).wrap(MOVED, print)
    assert not hasattr(SamplingParams, "moved")


def test_the_supported_releases_are_those_of_the_extra():
    extra = f"vllm>={shown(OLDEST)},<{NEWEST[0]}.{NEWEST[1] + 1}"
    assert extra in (ROOT / "pyproject.toml").read_text()


def test_no_other_module_asks_for_the_version():
    sources = (path for path in ROOT.glob("app/**/*.py") if path.parent.name != "compat")
    asks = re.compile(r"vllm\.__version_tuple__|\bRELEASE\b")
    assert [path for path in sources if asks.search(path.read_text())] == []
