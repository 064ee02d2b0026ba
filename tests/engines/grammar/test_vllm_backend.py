"""vLLM's guidance back end, called without an engine."""

import asyncio

import pytest

from completiond.core.request.constraint import Constraint

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("grammar", 'root ::= "(" root ")" | "::="'),
        ("grammar", '?start: "yes" | "no"'),
        ("json", '{"properties": {"a": {}}}'),
        ("regex", "a ::= b"),
        ("choice", '["a", "b"]'),
    ],
)
def test_vllm_passes_our_lark_on_unchanged(grammars, kind, source):
    from llguidance import LLMatcher
    from vllm.v1.structured_output import backend_guidance as backend

    lark = asyncio.run(grammars.as_lark(Constraint(kind, source, "field"))).source
    serialized = backend.serialize_guidance_grammar(backend.StructuredOutputOptions.GRAMMAR, lark)
    assert serialized == LLMatcher.grammar_from_lark(lark)
    assert not LLMatcher.validate_grammar(serialized)
