"""Scores a CSV file with minicons, in the clients' venv: MODEL IN OUT BATCH_SIZE."""

import csv
import json
import sys
import time
from pathlib import Path

from minicons.scorer import IncrementalLMScorer

model, source, output, size = *sys.argv[1:4], int(sys.argv[4])
rows = list(csv.DictReader(Path(source).read_text().splitlines()))
scorer, scores = IncrementalLMScorer(model, "cpu", dtype="float32"), []
options = {"reduction": lambda each: each.sum().item(), "bos_token": "context" not in rows[0]}
started = time.perf_counter()
for batch in (rows[at : at + size] for at in range(0, len(rows), size)):
    texts = [row["text"] for row in batch]
    if "context" in rows[0]:
        scores += scorer.conditional_score([row["context"] for row in batch], texts, **options)
    else:
        scores += scorer.sequence_score(texts, **options)
Path(output).write_text(json.dumps(scores))
print(time.perf_counter() - started)
