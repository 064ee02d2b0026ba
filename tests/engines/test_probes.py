"""What a start finds out about an engine."""

import asyncio

import pytest

from completiond import StartupError
from completiond.engines.vllm.startup import probes
from tests.support.scripted import ScriptedEngine


@pytest.mark.embedded
@pytest.mark.parametrize("fault", [None, "generate", "score"])
def test_one_changed_bit_is_not_deterministic(open_model, tiny_model, monkeypatch, fault):
    """The embedded engine's bits do not depend on the batch, so it passes as it is."""
    with open_model(tiny_model, max_model_len=64) as model:
        engine = model._service.model.engine
        generate, score, running = engine.generate, engine.score, []

        async def varies_in_a_batch(request):
            running.append(request)
            async for step in generate(request):
                error = 1e-6 * (len(running) > 1)
                yield step._replace(
                    tokens=[token._replace(logprob=token.logprob - error) for token in step.tokens]
                )

        async def differs_at_the_end(request):
            scores = await score(request)
            scores.rows.logprobs[-1, 0] *= 1 + 2**-22
            return scores

        if fault:
            faulty = {"generate": varies_in_a_batch, "score": differs_at_the_end}
            monkeypatch.setattr(engine, fault, faulty[fault])
        assert model._portal.call(probes.is_deterministic, engine) == (fault is None)


def test_a_path_that_fails_stops_the_start_and_is_named(caplog):
    class Changed(ScriptedEngine):
        async def score_named(self, *_):
            raise AttributeError("'RequestOutput' has no 'prompt_token_id_logprobs'")

    with pytest.raises(StartupError, match="for `prompt_logprob_token_ids`: 'RequestOutput' has"):
        asyncio.run(probes.try_paths(Changed(), has_masks=False, strict=True))
    asyncio.run(probes.try_paths(Changed(), has_masks=False, strict=False))
    assert "for `prompt_logprob_token_ids`" in caplog.text


def test_an_engine_that_hangs_in_the_test_of_determinism_stops_the_start(monkeypatch):
    class Frozen(ScriptedEngine):
        async def generate(self, _):
            yield await asyncio.Future()

    monkeypatch.setattr(probes, "_PATIENCE", 0.01)
    with pytest.raises(StartupError, match="did not finish the test of `deterministic`"):
        asyncio.run(probes.is_deterministic(Frozen()))
