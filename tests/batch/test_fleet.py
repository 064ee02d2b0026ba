"""Several servers for one command."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from completiond import StartupError
from completiond.batch.sending import fleet
from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.servers import wait_for
from tests.support.shards import documents, read_rows, write_rows


@pytest.fixture
def on_both(command, scripted):
    write_rows("in.jsonl", documents("a", 80))

    def scored(second):
        urls = ["--url", scripted.url, "--url", second.url]
        return command("score", "in.jsonl", "-o", "out.jsonl", *urls, "--concurrency", 4)

    return scored


def assert_all_scored():
    rows = [(row["id"], row["error"]) for row in read_rows("out.jsonl")]
    assert rows == [(f"a{number}", None) for number in range(80)]


def test_servers_share_the_work_by_their_pace(scripted, on_both):
    with scripted_server(served_name="another name") as slow:
        slow.engine.pause = 0.5
        on_both(slow)
    assert_all_scored()
    assert 0 < len(slow.engine.scored) < len(scripted.engine.scored)
    assert len(slow.engine.scored) + len(scripted.engine.scored) == 80


@pytest.mark.parametrize("fate", ["leaves", "freezes", "fails"])
def test_the_work_of_a_server_that_dies_goes_to_the_other(scripted, on_both, fate, monkeypatch):
    monkeypatch.setattr(fleet, "PATIENCE", 40)
    scripted.engine.pause = 0.02

    async def doomed_score(request):
        taken.append(request)
        await asyncio.sleep(600 if fate != "fails" else 0)
        raise MemoryError

    with ThreadPoolExecutor() as pool, ExitStack() as serving:
        doomed, taken = serving.enter_context(scripted_server()), []
        doomed.engine.score = doomed_score
        running = pool.submit(on_both, doomed)
        wait_for(lambda: taken)
        if fate == "leaves":
            serving.close()
        elif fate == "freezes":
            doomed.engine.stalled_for = 1000
        assert running.result(60).exit_code == 0
    assert_all_scored()


def test_one_that_is_gone_at_the_start_is_named_and_left_out(on_both):
    with scripted_server() as gone:
        pass
    assert f"Cannot reach {gone.url}" in on_both(gone).stderr
    assert_all_scored()


def test_another_fingerprint_is_refused_before_any_row(scripted, on_both):
    engine = ScriptedEngine()
    engine.info = replace(engine.info, build="another")
    with (
        scripted_server(engine) as other,
        pytest.raises(StartupError, match=f"{other.url} has another model.* fingerprint"),
    ):
        on_both(other)
    assert scripted.engine.scored == engine.scored == []
