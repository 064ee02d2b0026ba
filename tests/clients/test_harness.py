"""lm-evaluation-harness over HTTP equals its own transformers back end."""

import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.clients.tasks import write_all_tasks
from tests.support.servers import SMOL, run_server
from tests.support.wire import assert_close

WINDOW = 256


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    tasks = write_all_tasks(folder)

    def evaluated(model, /, **arguments):
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        output = lm_eval.simple_evaluate(
            model, arguments, tasks=tasks, task_manager=manager, device="cpu", bootstrap_iters=0
        )
        return {
            task: [plain(sample["filtered_resps"]) for sample in output["samples"][task]]
            for task in tasks
        }

    return evaluated


def plain(value):
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


@pytest.fixture(scope="module")
def expected(evaluate):
    results = evaluate("hf", pretrained=SMOL, dtype="float32", max_length=WINDOW)
    assert [greedy for ((_, greedy),) in results["local_likelihood"]][:2] == [False, True]
    assert results["local_generation"][0] == [" 5, 6, 7, 8"]
    return results


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer_backend": "huggingface", "batch_size": 4},
        {"tokenizer_backend": "remote", "num_concurrent": 3},
    ],
    ids=["its own tokenizer", "ours over HTTP"],
)
def test_every_score_and_greedy_flag_is_equal(server, evaluate, expected, options):
    # Its API back end keeps two tokens fewer of a window than its transformers one.
    arguments = {
        "model": SMOL,
        "base_url": f"{server.url}/v1/completions",
        "max_length": WINDOW + 2,
    }
    got = evaluate("local-completions", auth_token=server.key, **arguments, **options)
    assert_close(got, expected, tolerance=2e-3)


def test_our_own_route_equals_it_where_the_boundary_is_clean(server):
    stock = HFLM(SMOL, dtype="float32", device="cpu")
    pairs = [
        ("1, 2, 3, 4,", " 5, 6"),
        ("Tea 🍵 is drunk in", " 東京 every day"),
        ("", "Hello there"),
    ]
    pairs += [("Question: Where is the map?\nAnswer: In the", " garden shed"), ("A: ", "Paris")]
    expected = stock.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (context, text), (logprob, greedy) in zip(pairs, expected, strict=True):
        reply = server.post("/v1/loglikelihood", context=context, continuations=text).json()
        (row,) = reply["data"]
        assert_close([row["logprob"], row["is_greedy"]], [logprob, greedy])


def test_a_document_longer_than_the_window():
    """The harness's rolling windows overlap by one token, and hold the one that is scored last."""
    text = " ".join(f"Entry {number} in the log." for number in range(40))
    stock = HFLM(SMOL, dtype="float32", device="cpu", max_length=63)
    (expected,) = stock.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (text,), 0)])
    with run_server("embedded", max_model_len=64) as small:
        reply = small.post("/v1/loglikelihood", continuations=text, stride=63).json()
    assert reply["data"][0]["token_count"] > 4 * 64
    assert_close(reply["data"][0]["logprob"], expected, tolerance=5e-3)
