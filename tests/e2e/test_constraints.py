import json
import re

import jsonschema
import pytest

from tests.support.wire import assert_close, events, fold, refusal

pytestmark = pytest.mark.slow
SCHEMA = {
    "type": "object",
    "properties": {
        "pet": {"enum": ["cat", "犬"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
    },
    "required": ["pet", "age"],
    "additionalProperties": False,
}
GRAMMAR = 'root ::= ("yes" | "no") "!"'


def follows_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


@pytest.mark.parametrize(
    ("fields", "accepts"),
    [
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "p", "schema": SCHEMA},
                }
            },
            follows_schema,
        ),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, follows_schema),
        ({"guided_regex": r" [0-9]{3}-[a-c]{2}"}, re.compile(r" [0-9]{3}-[a-c]{2}").fullmatch),
        (
            {"structured_outputs": {"choice": ["red", "緑 🍵", 'a "b"']}},
            {"red", "緑 🍵", 'a "b"'}.__contains__,
        ),
        ({"guided_grammar": GRAMMAR}, re.compile("(yes|no)!").fullmatch),
    ],
    ids=["response_format", "json", "regex", "choice", "grammar"],
)
def test_output_obeys_and_replays(server, fields, accepts):
    fields = fields | {"prompt": "Answer:", "n": 3, "seed": 2, "max_tokens": 40, "logprobs": 1}
    reply = server.complete(**fields)
    assert "warnings" not in reply
    for choice in reply["choices"]:
        assert choice["finish_reason"] == "stop"
        assert accepts(choice["text"])
    assert_close(fold(events(server.post(**fields, stream=True))), reply["choices"])


def test_json_object(server, smol):
    bias = dict.fromkeys(smol.encode("}") + smol.encode('"'), 12)
    choice = server.choice(
        "JSON:",
        response_format={"type": "json_object"},
        temperature=0,
        max_tokens=60,
        logit_bias=bias,
    )
    assert isinstance(json.loads(choice["text"]), dict)


def test_logprobs_stay_the_models_own(server, smol):
    choice = server.choice(
        "The sky is", guided_choice=[" purple"], logprobs=0, return_token_ids=True
    )
    ids = choice["prompt_token_ids"] + choice["token_ids"][:-1]
    assert_close(choice["logprobs"]["token_logprobs"], smol.scores(ids)[2:])


def test_a_schema_in_terms_that_llguidance_lacks(server):
    pets = [{"type": "object", "properties": {"kind": {"const": k}}} for k in ("cat", "dog")]
    names = {"type": "string", "format": "cuid", "enum": ["mine", "yours"]}
    schema = {"type": "object", "propertyNames": names, "required": ["mine"]}
    schema["additionalProperties"] = {"oneOf": pets}
    reply = server.complete("Pets:", guided_json=schema, n=4, max_tokens=60, seed=1)
    assert reply["warnings"] == ['The format "cuid" in `guided_json` is not enforced.']
    for choice in reply["choices"]:
        jsonschema.validate(json.loads(choice["text"]), schema)
    error = refusal(server.post(prompt="Hi", guided_json={"items": {"uniqueItems": True}}))
    assert error["message"].endswith('its uniqueItems at "#/items" is not supported.')


def test_a_byte_fallback_tokenizer_with_two_eos_ids(tiny_server):
    choices = tiny_server.complete("hello", guided_json=SCHEMA, n=8, max_tokens=60, seed=1)[
        "choices"
    ]
    assert all(follows_schema(choice["text"]) for choice in choices)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "(unclosed"},
        {"guided_grammar": "root ::= missing"},
        {"guided_json": {"type": "nonsense"}},
        {"guided_json": {"$ref": "#/nowhere"}},
        {"guided_json": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"guided_json": {"enum": ["x" * 70_000]}},
        {"guided_choice": []},
        {"guided_regex": "a", "guided_json": {"type": "null"}},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_constraint_is_refused_before_the_stream(server, fields):
    assert refusal(server.post(prompt="Hi", stream=True, **fields))["param"] == next(iter(fields))


def test_every_dialect_takes_constraints(server):
    pick = {"guided_choice": ["left"], "prompt": "Go"}
    assert server.post("/v1/llm/completions-sync", **pick).json()["output"]["text"] == "left"
    assert server.post("/mii/any", **pick).json()[0]["generated_text"] == "left"
    assert server.post("/completions", **pick).json()["choices"][0]["text"] == "left"
    job = {"prompt": "Go", "sampling_params": {"structured_outputs": {"choice": ["left"]}}}
    assert (
        server.post("/v2/any/runsync", input=job).json()["output"][0]["choices"][0]["text"]
        == "left"
    )


@pytest.mark.parametrize(
    "fields", [{"guided_grammar": 'start: A "a"\nA: /a+/'}, {"guided_regex": "a{999999999}"}]
)
def test_endless_forced_text_is_generated_and_not_looked_through(server, fields):
    choice = server.choice("Hi", max_tokens=3, **fields)
    assert (set(choice["text"]), choice["finish_reason"]) == ({"a"}, "length")


def test_a_choice_that_spells_a_special_token_is_text(server):
    assert server.choice("Hi", guided_choice=["<|endoftext|>x"])["text"] == "<|endoftext|>x"


def test_a_dead_end_is_the_constraints_fault(server):
    reply = server.post(prompt="Hi", guided_grammar='root ::= "a" b\nb ::= b "c"')
    assert refusal(reply)["param"] == "guided_grammar"
    assert server.choice("Hi", max_tokens=1)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_grammar": r'root ::= "\u0416a"'}, "Жa"),
        ({"guided_grammar": r"root ::= [\u0410-\u044f]"}, "[\u0410-\u044f]"),
        ({"guided_grammar": 'root ::= name ".txt"\nname ::= [a-z.]{1,6}'}, r"[a-z.]{1,6}\.txt"),
        ({"guided_grammar": '?start: "yes" | "no"'}, "yes|no"),
        ({"guided_grammar": 'root ::= start "!"\nstart ::= "go"'}, "go!"),
        ({"guided_choice": [f"label {number}" for number in range(2100)]}, r"label \d{1,4}"),
        (
            {"guided_json": {"type": "object", "properties": {"ok": {"type": "boolean"}}}},
            r'\{("ok": (true|false))?\}',
        ),
    ],
    ids=["escape", "range", "greedy", "lark", "start", "choices", "keys"],
)
def test_a_constraint_means_what_it_says(tiny_server, fields, pattern):
    for choice in tiny_server.complete("hello", n=4, seed=1, max_tokens=40, **fields)["choices"]:
        assert choice["finish_reason"] == "stop"
        assert re.fullmatch(pattern, choice["text"])


def test_huge_counts_of_items(tiny_server):
    schema = {"type": "array", "items": {"type": "integer"}}
    for bound in ({"maxItems": 65_535}, {"minItems": 2**31 - 1}):
        error = refusal(tiny_server.post(prompt="Hi", guided_json=schema | bound))
        assert "Items should be below 65535" in error["message"]
    fields = {"seed": 1, "max_tokens": 8}
    expected = tiny_server.choice("Hi", guided_json=schema, **fields)
    for most in (1000, 2**31 - 1):
        assert (
            tiny_server.choice("Hi", guided_json=schema | {"maxItems": most}, **fields) == expected
        )


def test_a_grammar_whose_masks_grow_slow_fails_alone(server, smol):
    grammar = "root ::= item+\nitem ::= [a-zA-Z ] | item item"
    bias = dict.fromkeys(smol.encode(" the"), 100)
    # llguidance's own limits would allow this many tokens.
    reply = server.post(prompt="Hi", guided_grammar=grammar, logit_bias=bias, max_tokens=48)
    assert "too complex" in refusal(reply)["message"]
    assert server.choice("Hi", max_tokens=1)
