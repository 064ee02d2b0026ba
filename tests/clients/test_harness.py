"""lm-evaluation-harness over HTTP equals its own transformers back end."""

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.clients.tasks import write_all_tasks
from tests.support.servers import SMOL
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
