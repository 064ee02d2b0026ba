"""`Model.score_pairs`."""

import signal
import threading

import numpy as np
import pandas as pd
import pytest

import completiond
from completiond import local
from completiond.service.service import Service
from tests.support.reference import reference
from tests.support.scripted import ScriptedEngine, model_files
from tests.support.servers import wait_for


@pytest.fixture
def scripted_engine(monkeypatch):
    engine = ScriptedEngine()

    def load(settings, metrics):
        return Service(settings, model_files(), engine, metrics)

    monkeypatch.setattr(local, "load_service", load)
    return engine


@pytest.mark.embedded
def test_scores_equal_those_of_transformers(open_model, tiny_model):
    contexts, continuations = [[1, 305], [1, 300]], [np.array([310, 320]), (330,)]
    with open_model(tiny_model) as model:
        rows = model.score_pairs(contexts, continuations)
    for row, context, continuation in zip(rows, contexts, continuations, strict=True):
        expected = sum(reference(tiny_model).scores([*context, *continuation])[1:])
        assert row["logprob"] == pytest.approx(expected, abs=1e-3)


def test_series_go_in_and_a_data_frame_comes_out(scripted_engine, capsys):
    columns = {"prefix": ["z", "b", None, "a", "a"], "end": [" is", "", " x", np.nan, " cat sat"]}
    items = pd.DataFrame(columns, index=[9, 7, 5, 3, 1])
    with completiond.Model(max_pending=2) as model:
        scores = pd.DataFrame(model.score_pairs(items.prefix, items.end), index=items.index)
        assert "5/5" in capsys.readouterr().err
        for label in (9, 1):
            (expected,) = model.loglikelihood(items.prefix[label], items.end[label]).data
            assert scores.logprob[label] == expected.logprob
        assert scores.error.notna().tolist() == [False, True, True, True, False]
        assert (scores.logprob.dtype, scores.columns[-1]) == (float, "error")
        words = model.score_pairs("", ["b c", "", "a"], by="word", bits=True, progress=False)
        assert capsys.readouterr().err == ""
        parts = [(row["pair"], row["word"]) for row in words]
        assert parts == [(0, "b"), (0, " c"), (1, None), (2, "a")]
        assert words[0]["surprisal"] == pytest.approx(-words[0]["logprob"] / np.log(2))
        assert model.score_pairs([], []) == []


def test_a_wrong_call_raises_and_an_unknown_field_warns(scripted_engine):
    wrong = {
        "has 1 items": (["a"], ["b", "c"], {}),
        "not one string": ("a", "bc", {}),
        "`by`": ("a", ["b"], {"by": "words"}),
        "`detail`": ("a", ["b"], {"detail": "words"}),
        "absent": ("a", ["b"], {"model": "absent"}),
    }
    with completiond.Model() as model:
        for words, (contexts, continuations, fields) in wrong.items():
            with pytest.raises(completiond.CompletionError, match=words):
                model.score_pairs(contexts, continuations, **fields)
        assert scripted_engine.scored == []
        with pytest.warns(UserWarning, match="strid"):
            model.score_pairs("a", [" b"], strid=2)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, completiond.CompletionError])
def test_pairs_run_together_until_ctrl_c_or_a_close(scripted_engine, stop):
    scripted_engine.pause = 2

    def interrupt():
        wait_for(lambda: len(scripted_engine.scored) > 30)
        if stop is KeyboardInterrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            model.close()

    with completiond.Model() as model:
        (thread := threading.Thread(target=interrupt)).start()
        with pytest.raises(stop):
            model.score_pairs("a", [f" {number}" for number in range(2000)])
        thread.join()
        wait_for(lambda: model._service.admission.pending == 0)
    assert len(scripted_engine.scored) < 300
