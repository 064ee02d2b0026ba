"""The manual's recipe for Ray Data."""

import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pyarrow.parquet as pq

from tests.support.ray_cluster import two_nodes
from tests.support.servers import COMMAND, ROOT, SMOL, started, wait_for
from tests.support.shards import documents, read_rows, write_rows

NAMES = [f"{number}.jsonl.gz" for number in range(16)]


def actors(node):
    found = []
    for child in psutil.Process(node.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "MapBatches(Scorer)" in " ".join(child.cmdline()):
                found.append(child)
    return found


def test_with_an_actor_killed_every_row_comes_once_and_equals_the_commands(tmp_path):
    shards, output = tmp_path / "in", tmp_path / "ray"
    for name in NAMES:
        write_rows(shards / name, [*documents(name, 15), {"id": f"{name} none", "text": None}])
    page = (ROOT / "docs/recipes.md").read_text()
    recipe = re.search(r"## Ray Data.*?```python\n(.*?)```", page, re.DOTALL)[1]
    recipe = recipe.replace("num_gpus=1", "num_cpus=2").replace("=1024", "=16")
    with (
        two_nodes("--num-cpus=3") as (env, nodes),
        started([sys.executable, "-c", recipe, SMOL, shards, output], env) as (driver, log),
    ):

        def written():
            assert driver.poll() is None, log.read_text()[-3000:]
            return len(list(output.glob("*.parquet")))

        wait_for(lambda: written() >= len(NAMES) // 3, 600)
        (_,), (victim,) = map(actors, nodes)
        victim.kill()
        assert written() < len(NAMES) - 2
        assert driver.wait(600) == 0
    subprocess.run([*COMMAND, "score", shards, SMOL, "-o", tmp_path / "own"], check=True)

    def figures(rows):
        return sorted((r["id"], r["logprob"], r["token_count"], bool(r["error"])) for r in rows)

    expected = figures(row for name in NAMES for row in read_rows(tmp_path / "own" / name))
    assert figures(pq.read_table(output).to_pylist()) == expected
    assert len(expected) == 16 * len(NAMES)
