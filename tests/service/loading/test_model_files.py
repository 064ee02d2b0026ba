"""What is read from a model's files, in the layouts that real families have."""

import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import completiond
from completiond.core.choices.choice import Choice
from completiond.core.choices.events import Token
from completiond.service.loading.model_files import load_model_files
from completiond.service.loading.source import locate_model
from completiond.settings import Settings
from tests.support.adapters import save_adapter
from tests.support.plans import files, plan
from tests.support.servers import COMMAND

PYTHON_TOKENIZER = """
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {chr(number): number for number in range(256)}
"""


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def load(model, **engine_args):
    settings = Settings(model=str(model), engine_args=engine_args)
    return load_model_files(settings, locate_model(settings))


def test_an_eos_that_only_the_text_config_has(folder):
    (folder / "generation_config.json").unlink()
    config = {"model_type": "qwen3_5", "text_config": {"eos_token_id": 7}}
    (folder / "config.json").write_text(json.dumps(config))
    assert load(folder).tokenizer.eos_ids == (2, 7)


def test_an_eos_that_only_the_engine_knows_is_a_clean_stop():
    planned = plan({"prompt": "a"})
    choice = Choice(planned, planned.prompts[0], files().tokenizer.vocabulary, 0, None)
    (delta,) = choice.push(Token(500, ends=True))
    assert (delta.text, delta.finish_reason, delta.stop_reason) == ("", "stop", None)


def test_a_config_from_elsewhere(folder, tmp_path):
    (folder / "generation_config.json").unlink()
    (folder / "config.json").rename(tmp_path / "config.json")
    assert load(folder, hf_config_path=str(tmp_path)).tokenizer.eos_ids == (2, 3)


def test_the_token_among_the_engine_arguments_goes_to_the_hub(tmp_path):
    seen = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            seen.append(self.headers["Authorization"])
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        flags = ["someone/model", "--port", "0", "--engine-arg", "hf_token=secret"]
        subprocess.run([*COMMAND, "serve", *flags], env=os.environ | env, timeout=120)
        hub.shutdown()
    assert set(seen) == {"Bearer secret"}


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_a_tokenizer_written_in_python_is_refused_with_the_way_out(
    folder, tiny_model, trust_remote_code
):
    (folder / "tokenizer.json").unlink()
    (folder / "letters.py").write_text(PYTHON_TOKENIZER)
    config = {
        "tokenizer_class": "Letters",
        "auto_map": {"AutoTokenizer": ["letters.Letters", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(completiond.StartupError, match=r"no tokenizer\.json.*tokenizer=NAME"):
        load(folder, trust_remote_code=trust_remote_code)
    assert load(folder, tokenizer=tiny_model).tokenizer.bos == [1]


def test_the_embedded_engine_says_that_it_cannot_read_params_json(folder):
    (folder / "config.json").rename(folder / "params.json")
    with pytest.raises(completiond.StartupError, match=r"params\.json, which needs the vllm"):
        completiond.Model(str(folder), engine="embedded")


@pytest.mark.vllm
def test_deterministic_is_refused_by_name_on_a_cpu(open_model, tiny_model):
    with pytest.raises(completiond.StartupError, match=r"`deterministic` needs .*GPU"):
        open_model(tiny_model, deterministic=True)
    assert "VLLM_BATCH_INVARIANT" not in os.environ


@pytest.mark.vllm
def test_vllm_is_not_given_an_adapter_among_the_weights(open_model, tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path)
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    with pytest.raises(completiond.StartupError, match="adapter's files beside its weights"):
        open_model(str(tmp_path))
