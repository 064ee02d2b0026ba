import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from completiond.core.errors import CompletionError
from completiond.core.request.constraint import Constraint
from completiond.engines.grammar import grammars as limits
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
SMALL = Constraint("regex", "[a-z]+", "small")
PROSE = "The quick brown fox jumps over the lazy dog and then goes home to sleep " * 6


def grammar(source):
    return Constraint("grammar", source, "field")


def array(most):
    schema = {"type": "array", "items": {"type": "integer"}, "maxItems": most}
    return Constraint("json", json.dumps(schema), "field")


def slow(number=0):
    """Its compile takes minutes and little memory, in comparing each key with every other."""
    branches = [{"properties": {f"{key}": {} for key in range(2500)}}] * 2
    return Constraint("json", json.dumps({"allOf": branches * 20, "title": f"{number}"}), "field")


@pytest.fixture
def workers():
    """The live child processes that have started since."""
    before = set(psutil.Process().children())

    def running():
        found = set()
        for child in set(psutil.Process().children()) - before:
            with suppress(psutil.NoSuchProcess):
                child.info = child.as_dict(["status", "cpu_times"])
                found |= {child} if child.info["status"] != psutil.STATUS_ZOMBIE else set()
        return found

    return running


def runs(worker):
    def used():
        return sum(worker.cpu_times()[:2])

    with suppress(psutil.NoSuchProcess):
        before = used()
        time.sleep(0.5)
        return used() > before
    return False


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110 (other processes set it)
            await asyncio.sleep(0.01)


def test_a_compile_that_fills_memory_is_ended_and_the_next_one_works(grammars):
    # Inside Lark, a schema's counts reach llguidance unseen.
    hidden = grammar(f"start: %json {array(2**31 - 1).source}")
    with pytest.raises(CompletionError, match="`field` is not usable: it does not compile within"):
        asyncio.run(grammars.matcher(hidden))
    assert asyncio.run(grammars.matcher(SMALL))


@pytest.mark.parametrize(
    "constraint",
    [slow(), grammar("root ::= i\ni ::= [a-z ] | " + " | ".join("i " * n for n in range(2, 12)))],
    ids=["schema", "first mask"],
)
def test_a_compile_ends_at_the_time_limit(grammars, monkeypatch, constraint):
    monkeypatch.setattr(limits, "MAX_COMPILE_SECONDS", 0.3)
    with pytest.raises(CompletionError, match=r"does not compile within 0\.3 s"):
        asyncio.run(grammars.matcher(constraint))


def test_big_compiles_are_few_hold_up_nobody_and_stop_when_abandoned(
    grammars, workers, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_COMPILE_SECONDS", 600)

    async def crowd():
        executor = ThreadPoolExecutor(1)
        executor.shutdown()
        asyncio.get_running_loop().set_default_executor(executor)
        big = [asyncio.create_task(grammars.matcher(slow(number))) for number in range(4)]
        await until(lambda: any(worker.info["cpu_times"].user > 0.8 for worker in workers()))
        assert await asyncio.wait_for(grammars.matcher(SMALL), 60)
        assert not any(task.done() for task in big)
        assert len(workers()) <= limits.QUICK_WORKERS + limits.SLOW_WORKERS
        for task in big:
            task.cancel()
        await asyncio.wait(big)
        await until(lambda: not any(map(runs, workers())))

    asyncio.run(crowd())


def test_those_who_ask_together_share_a_compile_that_outlives_the_first(grammars, workers):
    async def together():
        first, *others = [asyncio.create_task(grammars.matcher(SMALL)) for _ in range(5)]
        await until(workers)
        first.cancel()
        return await asyncio.gather(*others)

    assert len(set(asyncio.run(together()))) == 4
    assert len(workers()) == 1


def test_the_cache_keeps_the_latest(grammars, workers):
    def ask(number):
        return asyncio.run(grammars.matcher(Constraint("regex", f"{number}", "field")))

    for number in range(limits.MAX_CACHED + 1):
        ask(number)
    grammars.close()
    assert not workers()
    assert ask(1)
    with pytest.raises(CompletionError, match="could not run"):
        ask(0)


def test_a_worker_that_died_while_idle_is_replaced(grammars, workers):
    asyncio.run(grammars.matcher(SMALL))
    (worker,) = workers()
    worker.kill()
    wait_for(lambda: not workers())
    assert asyncio.run(grammars.matcher(array(3)))


def test_no_worker_outlives_a_script_that_is_killed_in_a_compile(tmp_path):
    (tmp_path / "schema").write_text(slow().source)
    (tmp_path / "script.py").write_text(
        "import asyncio, pathlib\n"
        "from completiond.engines import grammar, pool\n"
        "pool = pool.Pool(grammar.__name__, 1, lambda: {'tokens': ['{'], 'special': []})\n"
        "for source in ['{}', pathlib.Path('schema').read_text()]:\n"
        "    asyncio.run(pool.run({'kind': 'json', 'source': source, 'seconds': 600}, len))\n"
        "    print(flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stdout=-1) as script:
        script.stdout.readline()
        (worker,) = psutil.Process(script.pid).children()
        used = worker.cpu_times().user
        wait_for(lambda: worker.cpu_times().user > used + 0.1)
        script.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


AMBIGUOUS = grammar("root ::= item+\nitem ::= [a-zA-Z ] | item item")
HONEST = [
    grammar('root ::= (text | "<b>" root "</b>")*\ntext ::= [^<]+'),
    grammar('root ::= (word " "?){1,200}\nword ::= [a-zA-Z]{1,20}'),
    grammar('root ::= (word | " " | "(" root ")")+\nword ::= [a-zA-Z]+'),
    grammar('root ::= .* "</think>" answer\nanswer ::= "(" answer ")" | [0-9]+'),
]


def masks(grammars, constraint, ids):
    matcher = asyncio.run(grammars.matcher(constraint))
    for token in ids:
        assert matcher.allowed()[token]
        matcher.consume(token)


def follow(grammars, constraint, ids):
    async def steps():
        follower = await grammars.follower(constraint)
        for token in ids:
            await follower.follow([token])

    asyncio.run(steps())


@pytest.mark.parametrize("walk", [masks, follow])
def test_only_slow_masks_fail_their_sequence(grammars, tokenizer, walk):
    ids = tokenizer.encode(PROSE).ids
    for constraint in HONEST:
        walk(grammars, constraint, ids)
    # llguidance's own limits would let these pass.
    with pytest.raises(CompletionError, match="too complex"):
        walk(grammars, AMBIGUOUS, ids[:40])


def test_an_eos_before_the_end_is_a_dead_end(grammars, tokenizer):
    constraint, eos = grammar('root ::= "one two"'), tokenizer.eos_ids[0]
    follow(grammars, constraint, [*tokenizer.encode("one two").ids, eos])
    for text in ["one", "one two three"]:
        with pytest.raises(CompletionError, match="allows no token"):
            follow(grammars, constraint, [*tokenizer.encode(text).ids, eos])
