"""A remote corpus on SeaweedFS, a real S3-compatible server. It needs `weed` on PATH."""

import base64
import json
import os
import random
import subprocess
from contextlib import suppress

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.servers import COMMAND, started, wait_for
from tests.support.shards import documents, read_rows, write_rows

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}


@pytest.fixture
def s3(tmp_path, free_ports, monkeypatch):
    """With an empty bucket, `corpus`. The variables point commands at this server alone."""
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {"name": "test", "actions": ["Admin", "Read", "Write", "List"]}
    user["credentials"] = [{"accessKey": "dummy", "secretKey": "dummy"}]
    (config := tmp_path / "s3.json").write_text(json.dumps({"identities": [user]}))
    variables = KEYS | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command = ["weed", "server", "-s3", f"-s3.config={config}", f"-dir={tmp_path}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    command += ["-volume.max=30", "-volume.preStopSeconds=0"]
    with started(command + [f"-{name}={port}" for name, port in ports.items()]):
        system = fsspec.filesystem("s3")

        def is_ready():
            with suppress(Exception):
                system.makedirs("corpus", exist_ok=True)
                system.pipe("corpus/ready", b"yes")
                return True

        wait_for(is_ready, 120)
        yield system


def test_a_corpus_is_scored_across_a_kill(scripted, s3, tmp_path):
    names = [f"part/{number}.jsonl.{'zst' if number % 2 else 'gz'}" for number in range(6)]
    for name in names:
        write_rows(f"s3://corpus/in/{name}", documents(name, 20))
    # This one is large enough to be uploaded in several parts.
    noise = [base64.b64encode(random.Random(n).randbytes(2**22)) for n in range(20)]
    table = pa.Table.from_pylist(documents("p", 20)).append_column("noise", pa.array(noise))
    with s3.open("corpus/in/z.parquet", "wb") as file:
        pq.write_table(table, file)
    s3.pipe("corpus/in/broken.jsonl.gz", b"not compressed")

    def score(source, output, *flags):
        return [*COMMAND, "score", source, "-o", output, "--url", scripted.url, *flags]

    def run(*arguments, **variables):
        env = os.environ | variables
        return subprocess.run(score(*arguments), capture_output=True, text=True, env=env)

    scripted.engine.pause = 0.1
    with started(score("s3://corpus/in", "s3://corpus/out", "--concurrency", "2")) as (process, _):
        wait_for(lambda: len(scripted.engine.scored) > 50, 120)
        process.kill()
    scripted.engine.pause = 0
    result = run("s3://corpus/in/**", "s3://corpus/out/")
    assert "140 rows of 7 files" in result.stderr, result.stderr
    assert "Error: Cannot read s3://corpus/in/broken.jsonl.gz" in result.stderr
    assert "140 rows of 7 files" in run("s3://corpus/in", "s3://corpus/out").stderr
    assert scripted.metric('completiond_requests_total{route="/v1/loglikelihood"') <= 142
    s3.invalidate_cache()
    outputs = [name for name in s3.find("corpus/out") if "/." not in name]
    assert outputs == [f"corpus/out/{name}" for name in [*names, "z.parquet"]]
    for name in names:
        for row, given in zip(
            read_rows(f"s3://corpus/out/{name}"), documents(name, 20), strict=True
        ):
            reply = scripted.post("/v1/loglikelihood", continuations=given["text"]).json()
            assert (row["id"], row["logprob"]) == (given["id"], reply["data"][0]["logprob"])
    with s3.open("corpus/out/z.parquet") as file:
        assert pq.read_table(file).select(table.column_names).equals(table)

    refusals = [
        run("s3://corpus/in", "s3://mistyped/out"),
        run("s3://corpus/absent", "s3://corpus/other/"),
        run("s3://corpus/in", tmp_path / "local", AWS_SECRET_ACCESS_KEY="mistyped"),
    ]
    print([each.stderr for each in refusals])
    assert [(each.returncode, each.stderr.count("\n")) for each in refusals] == [(1, 1)] * 3
    assert not s3.exists("mistyped")
