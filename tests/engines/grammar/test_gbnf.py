import json
import random

import pytest

from completiond.engines.grammar import lexemes
from tests.support.accepts import accepted, accepts, byte_matcher
from tests.support.gbnf import ALPHABET, language, random_grammar


def assert_same_language(seed):
    text, rules = random_grammar(random.Random(seed))
    if wanted := language(rules, 4):
        assert accepted(byte_matcher("grammar", text), ALPHABET, 4) == wanted, text
    return bool(wanted)


def test_generated_grammars_accept_exactly_their_language():
    # llguidance panics on the large lexeme of the last.
    assert sum(map(assert_same_language, [*range(60), 1477])) > 45


def test_so_do_those_that_are_too_large_to_analyse(monkeypatch):
    monkeypatch.setattr(lexemes, "MAX_ANALYSIS_STEPS", 0)
    assert sum(map(assert_same_language, range(15))) > 10


NESTED = 'root ::= "(" root ")" | '


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r'root ::= "\u0416a"', ["Жa"], ["䅪"]),
        (r"root ::= [\u0410-\u044f]", ["А", "я"], ["a", "ЖЖ"]),  # noqa: RUF001
        (r'root ::= "\xe9\U0001F375\ud83c\udf75\t\"\\"', ['é🍵🍵\t"\\'], []),
        (r"root ::= [+&&~~/[a\-z-]+", ["+&~/[a-z"], ["b", ","]),
        (r"root ::= [^\x00-\u0416] .", ["я\n", "🍵🍵"], ["Жa"]),
        ('root ::= name ".txt"\nname ::= [a-z.]+', ["a.b.txt", "..txt"], [".txt"]),
        (NESTED + 'name ".txt" root?\nname ::= [a-z.]+', ["(a.txt.txt)"], ["(a.tx)"]),
        ('root ::= "a" root "c" | "ab" | "abd" "x"', ["ab", "aabc", "aabdxc"], ["abd"]),
        (NESTED + '"é"+ tail\ntail ::= "è" | tail "!"', ["(ééè!)"], ["é"]),
        ('root ::= start "!"\nstart ::= "go"', ["go!"], ["go"]),
        ('root ::= "a"\n  | "b"\n  "c"', ["a", "bc"], ["b"]),
        ('root ::= "\nstart: #"', ["\nstart: #"], [""]),
        ('root ::= ""', [""], ["a"]),
        ('?start: "yes" | "no"', ["yes", "no"], ["y"]),
        ('// a ::= b\nstart: "::="', ["::="], [""]),
        # A lexeme that can follow itself may swallow the next only if the result parses too.
        ('root ::= w x w\nx ::= ("(" x ")")?\nw ::= [a-z]+', ["ab"], ["a"]),
        ('root ::= (w | "(" root ")"){2,}\nw ::= [a-z]+', ["ab"], ["a"]),
        ('root ::= ("<" x | x ">")*\nx ::= w | "(" x ")"\nw ::= [a-z]+', ["<ab>"], ["<a>"]),
        ('root ::= (w | "(" root ")")*\nw ::= [a-z]{2,3}', ["abcd"], ["a"]),
        ('root ::= (w " "?){1,2}\nw ::= [a-z]{1,2}', ["abcd", "a bc"], ["abc de"]),
    ],
)
def test_what_a_grammar_accepts(grammar, good, bad):
    assert [text for text in good + bad if accepts("grammar", grammar, text)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('other ::= "a"', "no rule 'root'"),
        ("root ::= missing", "no rule 'missing'"),
        ('root ::= "a', "'\"' that is not closed"),
        ("root ::= [0", "'[' that is not closed"),
        ('root ::= ("a"', "'(' that is not closed"),
        ('root ::= "a")', "closes nothing"),
        ("root ::= *", "unexpected '*'"),
        (r'root ::= "\u04"', "invalid escape"),
        (r'root ::= "\U00110000"', "invalid escape"),
        (r'root ::= "\ud83c"', "surrogate"),
        ("root ::= [z-a]", "range z-a"),
        ("root ::= []", "no character"),
        ('root ::= "a"{3,2}', "repetition {3,2}"),
    ],
)
def test_a_mistake_is_named(grammar, cause):
    with pytest.raises(ValueError, match="rule") as caught:
        byte_matcher("grammar", grammar)
    assert cause in str(caught.value)


def test_long_lists_and_chains():
    labels = [f"label {number}" for number in range(4000)]
    listed = NESTED + 'label " " root?\nlabel ::= ' + "|".join(map(json.dumps, labels))
    chain = "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(1200))
    assert accepts("grammar", listed, "(label 3999 label 39 )")
    assert accepts("grammar", chain + 'r1200 ::= "b"', "a" * 1200 + "b")
    assert accepts("grammar", chain + 'r1200 ::= "b" root?', "a" * 1200 + "b")
    assert accepts("choice", json.dumps(labels), "label 3999")
    assert not accepts("choice", json.dumps(labels), "label 4000")


def test_generated_choices_are_accepted_and_nothing_else():
    for draw in map(random.Random, range(50)):
        words = ["".join(draw.choices("aЖЯ\n", k=draw.randrange(4))) for _ in range(8)]
        words = words[: draw.randint(1, 8)]
        assert accepted(byte_matcher("choice", json.dumps(words)), ALPHABET, 4) == set(words)
