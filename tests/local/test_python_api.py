import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import completiond
from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.scheduling.scheduler import Scheduler
from completiond.service.admission.replies import Room
from tests.support.servers import wait_for
from tests.support.wire import assert_close, fold

pytestmark = pytest.mark.embedded
FIELDS = {"seed": 3, "n": 2, "logprobs": 2, "stop": "e", "max_tokens": 12}


@pytest.fixture(scope="module")
def model(open_model, tiny_model):
    with open_model(tiny_model) as opened:
        yield opened


def test_results_equal_the_servers(model, tiny_server):
    expected = tiny_server.complete(["hello", "world"], **FIELDS)["choices"]
    reply = model.complete(("hello", "world"), **FIELDS)
    assert_close(reply.model_dump(exclude_unset=True)["choices"], expected)
    chunks = [
        chunk.model_dump(exclude_unset=True) for chunk in model.stream(["hello", "world"], **FIELDS)
    ]
    assert_close(fold(chunks), expected)
    scored = tiny_server.choice("hello world", echo=True, max_tokens=0, logprobs=0)["logprobs"]
    assert_close(
        model.score("hello world").choices[0].logprobs.token_logprobs, scored["token_logprobs"]
    )


def test_refusals_and_warnings(model):
    with pytest.raises(completiond.CompletionError) as caught:
        model.complete("hello", top_p=2)
    assert (caught.value.status, caught.value.param) == (400, "top_p")
    assert "`max_tokens`" in model.complete("hello", max_token=1).warnings[0]


def test_a_stream_that_is_closed_frees_its_place(open_model, tiny_model):
    with open_model(tiny_model, max_pending=1) as model:
        stream = model.stream("hello", max_tokens=-1, ignore_eos=True)
        next(stream)
        with pytest.raises(completiond.CompletionError, match="limit"):
            model.complete("hello")
        stream.close()
        assert model.complete("hello").choices


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_every_call_fails_once_the_engines_thread_dies(open_model, tiny_model, monkeypatch):
    def die(*_):
        wait_for(lambda: model._service.admission.pending == len(calls))
        raise ZeroDivisionError

    calls = [
        lambda: model.complete("a", n=200),
        lambda: list(model.stream("b")),
        *[lambda: model.score(list(range(5, 50)))] * 2,
    ]
    with ThreadPoolExecutor(len(calls)) as pool, open_model(tiny_model) as model:
        monkeypatch.setattr(Scheduler, "record", die)
        for _ in ("waiting", "later"):
            errors = [future.exception(20) for future in list(map(pool.submit, calls))]
            assert [error.code for error in errors] == ["engine_dead"] * len(calls)


def test_importing_loads_no_engine():
    code = (
        "import sys, completiond.cli; print({'torch', 'vllm', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_loglikelihood_equals_the_servers(model, tiny_server):
    fields = {"context": "say hel", "continuations": ["lo", "p me"], "detail": "words"}
    expected = tiny_server.post("/v1/loglikelihood", **fields).json()
    reply = model.loglikelihood("say hel", ("lo", "p me"), detail="words")
    assert isinstance(reply, completiond.Loglikelihood)
    assert_close(reply.model_dump(exclude_unset=True)["data"], expected["data"])


def test_a_context_is_computed_once_and_gets_no_logits(model, monkeypatch):
    steps, forward = [], LoadedModel.forward

    def counted(self, ids, spans, rows):
        steps.append((len(ids), len(rows)))
        return forward(self, ids, spans, rows)

    monkeypatch.setattr(LoadedModel, "forward", counted)
    model.loglikelihood([7] * 300, [[8, 9, 10], [11, 12], [13]])
    assert [sum(column) for column in zip(*steps, strict=True)] == [299 + 6, 6]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_says_so_in_a_forked_child_and_once_it_is_closed(open_model, tiny_model):
    def in_the_child():
        with pytest.raises(completiond.CompletionError, match="fork"):
            model.complete("a")
        model.close()

    with open_model(tiny_model) as model:
        (child := multiprocessing.get_context("fork").Process(target=in_the_child)).start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0
        model.complete("a")
    for call in (lambda: model.score("a"), lambda: model.unload_adapter("a")):
        with pytest.raises(completiond.CompletionError, match="closed"):
            call()


def test_a_call_that_is_interrupted_while_it_waits_keeps_no_room(model):
    budget = model._service.admission.replies
    (taken := Room(budget)).grow(budget.limit)

    def interrupt():
        wait_for(lambda: budget.waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.score(list(range(5, 300)), logprobs=20, n=4)
    model._portal.call(taken.close)
    model.score("a")
    assert (budget.bytes.total, model._service.admission.pending) == (0, 0)
