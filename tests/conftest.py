import os
import signal
from tempfile import TemporaryDirectory

import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import SLOWED, SMOL, VLLM_ARGS, run_server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Suites run side by side, one on each core, where a second thread would only spin.
os.environ["OMP_NUM_THREADS"] = "1"

# A shell's background job ignores Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["embedded", "vllm"], default="embedded")


def pytest_ignore_collect(collection_path, config):
    """The tests in that folder import vLLM."""
    return (collection_path.name == "vllm" and config.option.engine != "vllm") or None


def pytest_collection_modifyitems(config, items):
    """With vLLM, run what uses a real engine. Without, run all that does not need vLLM."""

    def wanted(item):
        if config.option.engine == "embedded":
            return not item.get_closest_marker("vllm")
        uses_engine = "engine" in item.fixturenames and not item.get_closest_marker("embedded")
        return uses_engine or item.get_closest_marker("vllm")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def engine(request):
    return request.config.option.engine


@pytest.fixture(scope="session")
def server(engine):
    with run_server(engine, max_model_len=2048) as running:
        yield running


@pytest.fixture(scope="session")
def smol():
    from tests.support.reference import reference

    return reference(SMOL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Byte fallback, a BOS, two EOS ids, CodeLlama's infill markers and a chat template."""
    from tests.support.tiny import byte_fallback_tokenizer, save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"), byte_fallback_tokenizer(), eos=[2, 3])


@pytest.fixture(scope="session")
def adapter_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="session")
def tiny_server(engine, tiny_model, adapter_dir):
    settings = {"served_name": "tiny", "adapter_dir": adapter_dir, "max_adapter_rank": 16}
    with (
        TemporaryDirectory() as scratch,  # Its path is short, since vLLM puts sockets there.
        run_server(engine, tiny_model, env={"TMPDIR": scratch}, **settings) as running,
    ):
        yield running


@pytest.fixture(scope="session")
def weights_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="session")
def trainer(engine, tiny_model, weights_dir):
    """As TRL starts vLLM. There, an operator's processor that bans token 302 runs beside ours."""
    settings = {"logprobs_mode": "processed_logprobs", "max_logprobs": -1, "max_model_len": 128}
    settings |= {"training": True, "weights_dir": weights_dir, "vllm_replies": False}
    theirs = (
        {"logits_processors": "tests.support.their_processor:Ban302"} if engine == "vllm" else {}
    )
    program = SLOWED if engine == "embedded" else None
    with run_server(engine, tiny_model, engine_args=theirs, program=program, **settings) as running:
        running.banned = [302] if theirs else []
        yield running


@pytest.fixture(scope="session")
def open_model(engine):
    """The Python API on the engine under test."""
    import completiond

    def opened(name, engine_args=(), **options):
        arguments = (VLLM_ARGS if engine == "vllm" else {}) | dict(engine_args)
        options = {"dtype": "float32"} | options
        return completiond.Model(name, engine=engine, engine_args=arguments, **options)

    return opened


@pytest.fixture
def scripted():
    from tests.support.scripted import scripted_server

    with scripted_server() as running:
        yield running
