"""Each kind of constraint as a Lark grammar that llguidance has compiled."""

import json
from contextlib import suppress

import llguidance

from completiond.engines.grammar.gbnf import is_gbnf, parse_gbnf
from completiond.engines.grammar.json_schema.compiling import compile_schema
from completiond.engines.grammar.lexemes import to_lark, to_lark_by_character

# By default llguidance looks ahead through all text that a grammar forces. That never ends for a
# rule such as `/a+/ "a"`, and it turns text that spells a special token into that token.
_NO_LOOKAHEAD = '\n%llguidance {"no_forcing": true}\n'


def translate(vocabulary: llguidance.LLTokenizer, kind: str, source: str) -> str:
    """Raises ValueError. Nothing here limits its time or memory."""

    def compiled(rules: str) -> str:
        build(vocabulary, rules + _NO_LOOKAHEAD)
        return rules + _NO_LOOKAHEAD

    if kind == "json":
        return compile_schema(source, compiled)
    if kind == "regex":
        return compiled(f"start: /{llguidance.regex_to_lark(source, '')}/")
    if kind == "choice":
        # As one lexeme, since the parser takes only 2,000 alternatives.
        return compiled("start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(source))))
    if not is_gbnf(source):
        return compiled(source)
    root = parse_gbnf(source)
    # llguidance fails on a few valid lexemes, such as some whose alternatives overlap.
    with suppress(ValueError):
        return compiled(to_lark(root))
    return compiled(to_lark_by_character(root))


def build(vocabulary: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    """A matcher that has made its first mask. Raises ValueError."""
    matcher = llguidance.LLMatcher(
        vocabulary,
        llguidance.LLMatcher.grammar_from_lark(lark),
        log_level=0,
        limits=llguidance.LLParserLimits(verbose_errors=False),
    )
    matcher.compute_bitmask()
    if matcher.is_error():
        problem = matcher.get_error()
        # It panics where a grammar outgrows its tables, and that text would help nobody.
        raise ValueError("it is too complex." if problem.startswith("panic") else problem)
    return matcher
