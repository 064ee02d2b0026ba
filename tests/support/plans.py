"""Plans for real tokenizers, without an engine."""

import tempfile
from functools import cache

from transformers import AutoTokenizer

from completiond.core.planning.validation import Validator
from completiond.core.request.options import DialectOptions, EngineLimits, RequestSettings
from completiond.core.tokens.infill import find_infill
from tests.support.scripted import model_files
from tests.support.servers import SMOL
from tests.support.tiny import byte_fallback_tokenizer, save_tiny_model

TOKENIZERS = [
    SMOL,
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/roberta-base",
    "byte-fallback",
]
_FOLDER = tempfile.TemporaryDirectory()


@cache
def files(name=SMOL):
    if name == "byte-fallback":
        name = save_tiny_model(_FOLDER.name, byte_fallback_tokenizer())
    return model_files(name)


@cache
def stock_tokenizer(name):
    return (
        byte_fallback_tokenizer()
        if name == "byte-fallback"
        else AutoTokenizer.from_pretrained(name)
    )


def validator(name=SMOL, window=1024, tokenizer=None, **rules):
    tokenizer = tokenizer or files(name).tokenizer
    limits = EngineLimits("test", window, len(tokenizer.vocabulary.bytes))
    return Validator(
        ["served"], RequestSettings(**rules), limits, tokenizer, find_infill(tokenizer)
    )


def plan(fields, *arguments, **options):
    return validator(*arguments, **options).plan(fields, DialectOptions())
