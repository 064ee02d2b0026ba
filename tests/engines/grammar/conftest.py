import pytest

from completiond.engines.grammar.grammars import Grammars
from tests.support.scripted import model_files


@pytest.fixture(scope="session")
def tokenizer():
    return model_files().tokenizer


@pytest.fixture
def grammars(tokenizer):
    grammars = Grammars(tokenizer)
    yield grammars
    grammars.close()
