"""One run of lm-evaluation-harness, in the clients' venv. Prints its seconds and scores as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path

import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from tests.clients.tasks import write_choice_task

backend, arguments, shots, questions = map(json.loads, sys.argv[1:])
model = get_model(backend)(**arguments)
with tempfile.TemporaryDirectory() as folder:
    task = write_choice_task(Path(folder), questions, shots)
    manager = TaskManager(include_path=folder, include_defaults=False)
    # Imports and loading the model are start-up. Building, sending and scoring requests are not.
    started = time.perf_counter()
    output = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0)
    seconds = time.perf_counter() - started
scores = [score for sample in output["samples"][task] for score, _ in sample["filtered_resps"]]
print(json.dumps([seconds, scores]))
