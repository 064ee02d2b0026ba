import json

import jsonschema
import pytest
from pydantic import BaseModel

from completiond.core.request.constraint import ConstraintFields
from tests.support.accepts import accepts


class Tree(BaseModel):
    a: int
    b: "Tree | None" = None
    c: dict[str, int] = {}


def listing(*keys, **more):
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}} | more


def holding(**properties):
    return {"type": "object", "properties": properties}


def takes(schema, value):
    constraint = ConstraintFields(guided_json=schema).constraint(2**16)
    return accepts("json", constraint.source, json.dumps(value))


A, AB, AX = {"a": 1}, {"a": 1, "b": 2}, {"a": 1, "x": 2}
DEFINED = {"$defs": {"a/": listing("a")}}
REFERENCE = {"$ref": "#/$defs/a~1"}


@pytest.mark.parametrize(
    ("schema", "kept", "invented"),
    [
        (listing("a"), [A, {}], [AX]),
        (Tree.model_json_schema(), [{"a": 1, "b": A, "c": AX}], [AX, {"a": 1, "b": AX}]),
        ({"type": "array", "prefixItems": [listing("a")], "items": listing("a")}, [[A]], [[A, AX]]),
        (listing("a", required=["a", "b"]), [AB], [AB | AX]),
        ({"allOf": [listing("a"), listing("b")]}, [AB], [AX]),
        ({"allOf": [listing("a"), {"required": ["b"]}]}, [AB], [AB | AX]),
        (DEFINED | REFERENCE | listing("b", title="b"), [AB], [AX]),
        (DEFINED | {"allOf": [REFERENCE, listing("b")]}, [AB], [AX]),
        ({"allOf": [holding(p=listing("a")), holding(p=listing("b"))]}, [{"p": AB}], [{"p": AX}]),
        (listing("a", anyOf=[listing("b"), listing("x")], title="a"), [AB, AX], [AB | AX]),
        ({"anyOf": [listing("a"), listing("b")]}, [A, {"b": 1}], [AB]),
        (listing("a", patternProperties={"^b": {"type": "integer"}}), [AB], [AX]),
        ({"additionalProperties": listing("a")}, [{"any": A}], [{"any": AX}]),
        (holding(properties=listing("a")), [{"properties": A}], [{"properties": AX}]),
        # These list no key, or ask for more.
        ({"type": "object"}, [AX], []),
        (listing(), [AX], []),
        ({"type": "object", "required": ["a"]}, [AX], []),
        (listing("a", additionalProperties=True), [AX], []),
        (listing("a", additionalProperties={"type": "integer"}), [AX], []),
        (listing("a", minProperties=2, required=["a"]), [AX], []),
        (listing("a", enum=[AX]), [AX], []),
        ({"const": listing("a")}, [listing("a")], []),
        ({"allOf": [listing("a"), {"additionalProperties": True}]}, [AX], []),
        ({"allOf": [listing("a"), {"patternProperties": {"^x": {}}}]}, [AX], []),
        (listing("a", unevaluatedProperties=True, **{"x-guidance": {"lenient": True}}), [AX], []),
    ],
)
def test_an_object_gets_only_the_keys_that_its_schemas_list(schema, kept, invented):
    for value in kept + invented:
        jsonschema.validate(value, schema)
    assert [value for value in kept + invented if takes(schema, value)] == kept


def test_closing_does_not_make_overlapping_branches_look_distinct():
    with pytest.raises(ValueError, match="oneOf"):
        takes({"oneOf": [listing("a", required=["a"]), listing("b")]}, A)


@pytest.mark.parametrize(
    "schema",
    [{"properties": []}, listing("a", required=[[]]), {"allOf": 1}, {"$ref": "#/$ref/0"}],
)
def test_a_malformed_schema_is_left_for_llguidance_to_refuse(schema):
    with pytest.raises(ValueError, match=r"must be|xpected|does not exist"):
        takes(schema, A)
