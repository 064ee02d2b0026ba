"""Schemas as pydantic and zod 4 write them, which llguidance does not take as they are."""

import json
from datetime import date
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field, JsonValue, TypeAdapter

from completiond.core.request.constraint import ConstraintFields
from tests.support.accepts import accepts, byte_matcher


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "wolf"] = "dog"


class Leaf(BaseModel):
    arity: Literal[0] = 0


class Negation(BaseModel):
    arity: Literal[1] = 1
    of: Annotated["Leaf | Negation", Field(discriminator="arity")]


class Colour(StrEnum):
    RED = "red"
    GREEN = "green"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
BOOLEAN, STRING = {"type": "boolean"}, {"type": "string"}


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": BOOLEAN} | more


def holding(**properties):
    return {"type": "object", "properties": properties}


def constraint(schema):
    return ConstraintFields(guided_json=schema).constraint(2**16)


def draw(schema, count=20):
    """Random texts that the grammar allows. Closing marks are likelier, so that they end."""
    start, draws = byte_matcher("json", constraint(schema).source), np.random.default_rng(0)
    weights = np.array([1.0] * 128 + [0.05] * 128 + [1000.0])
    weights[list(b'",]}')] = 25
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while True:
            chances = weights * (np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0)
            if (byte := int(draws.choice(257, p=chances / chances.sum()))) == 256:
                break
            matcher.consume_token(byte)
            text.append(byte)
        yield text.decode()


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Pet, {"kind": "wolf"}),
        (list[Pet | None], [{"kind": "cat", "lives": 1}, None]),
        (Negation, {"arity": 1, "of": {"arity": 1, "of": {"arity": 0}}}),
        (dict[Colour, Pet], {"green": {"kind": "dog"}}),
        (dict[UUID, bool], {str(UUID(int=1)): True}),
        (dict[date, bool], {"2031-01-31": True}),
        (dict[Path, bool], {"a/b": True}),
        (dict[Annotated[str, Field(max_length=2)], JsonValue], {"ab": [1]}),
    ],
    ids=lambda value: "" if isinstance(value, dict | list) else str(value)[:40],
)
def test_pydantic_reads_every_reply(kind, example):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    assert accepts("json", constraint(schema).source, json.dumps(example))
    for text in draw(schema):
        jsonschema.validate(json.loads(text), schema)
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (STRING | {"format": "starts_with", "pattern": "^ab.*"}, "abc", "b"),
        (record(STRING), {"any": True}, {"any": 1}),
        (record({"enum": ["a", "b"]}, required=["b"]), {"b": True}, {"a": True}),
        (record({"enum": ["a", "b"], "pattern": "a"}), {"a": True}, {"b": True}),
        (record({"pattern": "^k[0-9]$"}, required=["k1"]), {"k1": True, "k2": True}, {"k1": 1}),
        (
            record({"anyOf": [{"const": "a"}, {"pattern": "^b+$"}, {"minLength": 4}]}),
            {"a": True, "bb": True, "long": True},
            {"c": True},
        ),
        (record(False), {}, {"a": True}),
        (holding(a=STRING, z=STRING) | {"propertyNames": {"pattern": "a"}}, {"a": ""}, {"z": ""}),
        (
            holding(a=record({"const": "x"}), b={"$ref": "#/properties/a/additionalProperties"}),
            {"a": {"x": True}, "b": True},
            {"b": 1},
        ),
        (holding(never={"not": {}}, a=STRING), {"a": ""}, {"never": 1}),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, -1.5, 1e39),
        ({"type": "array", "items": BOOLEAN, "uniqueItems": False}, [True, True], [1]),
        ({"oneOf": [holding(v={"const": 1}), holding(v={"const": 2})]}, {"v": 2}, {}),
        ({"oneOf": [{"$ref": "#/$defs/a"}, BOOLEAN], "$defs": {"a": STRING}}, "a", 1),
    ],
)
def test_every_reply_conforms(schema, right, wrong):
    validator, source = jsonschema.Draft202012Validator(schema), constraint(schema).source
    for value, conforms in ((right, True), (wrong, False)):
        assert validator.is_valid(value) == accepts("json", source, json.dumps(value)) == conforms
    for text in draw(schema):
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "its uniqueItems at {} is not supported."),
        ({"not": STRING}, "its not at {} is not supported."),
        (
            STRING | {"format": "password", "pattern": "^(?=.*[0-9]).+$"},
            "its pattern at {} is refused: look-around, including look-ahead and look-behind, is "
            "not supported.",
        ),
        (
            {"oneOf": [holding(v={"const": 1}), holding(v={"type": "number"})]},
            "its oneOf at {} has branches that may overlap.",
        ),
        (
            record({"pattern": "a", "maxLength": 3}),
            "its propertyNames at {} may have a length, or a pattern or format, but not both.",
        ),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(part, message):
    schema = holding(first=record(STRING), second={"$ref": "#/$defs/A/properties/b~1c"})
    schema["$defs"] = {"A": holding(**{"b/c": part})}
    with pytest.raises(ValueError, match=r"^its ") as refusal:
        byte_matcher("json", constraint(schema).source)
    assert str(refusal.value) == message.format('"#/$defs/A/properties/b~1c"')


def test_only_a_format_that_is_not_enforced_gets_a_warning():
    schema = holding(a={"format": "cuid"}, b={"format": "cuid"}, format={"const": {"format": "x"}})
    schema["properties"]["c"] = STRING | {"format": "date"}
    made = constraint(schema)
    assert made.warnings == ('The format "cuid" in `guided_json` is not enforced.',)
    assert accepts("json", made.source, '{"format": {"format": "x"}, "c": "2031-01-01"}')
    assert not accepts("json", made.source, '{"c": "soon"}')
