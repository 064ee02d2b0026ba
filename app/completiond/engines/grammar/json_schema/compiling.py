"""Compile a JSON schema. One that llguidance refuses is first put into terms that it knows.

A rewrite may allow fewer values than the schema does, but never more.
"""

import json
from collections.abc import Callable
from contextlib import suppress

from completiond.core.request.subschemas import Schema, reachable, target
from completiond.engines.grammar.json_schema.closing import close_objects, limit_item_counts
from completiond.engines.grammar.json_schema.property_names import replace_property_names
from completiond.engines.grammar.json_schema.refusals import START, Places, explain, rules_of
from completiond.engines.grammar.json_schema.unions import replace_one_ofs

_ASSERTIONS = (
    *("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "then"),
    *("else", "type", "const", "enum", "minLength", "maxLength", "pattern", "format", "minimum"),
    *("maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "items", "prefixItems"),
    *("additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("minContains", "maxContains", "properties", "patternProperties", "additionalProperties"),
    *("unevaluatedProperties", "propertyNames", "required", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_OF_THE_ROOT = ("$schema", "$defs", "x-guidance")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_BOUND = 2**53 - 1
"""llguidance cannot write a range as wide as a float's, which is how zod states that type."""


def compile_schema(source: str, compiled: Callable[[str], str]) -> str:
    """`compiled` takes Lark rules. Both raise ValueError."""
    schema = json.loads(source)
    limit_item_counts(schema)
    with suppress(ValueError):
        if '"oneOf"' in source:
            # llguidance refuses branches that may overlap, and closing them would hide that.
            compiled(rules_of(schema))
        close_objects(schema)
        return compiled(rules_of(schema))
    schema = json.loads(source)
    limit_item_counts(schema)
    places = Places(schema)
    if _pin_references(schema):
        _rewrite(schema, places)
        close_objects(schema)
    try:
        return compiled(rules_of(schema))
    except ValueError as error:
        raise explain(str(error), schema, places) from None


def schema_in(lark: str) -> str:
    """The schema that `compile_schema` ended with."""
    return lark.partition(START)[2].partition("\n")[0]


def _pin_references(root: Schema) -> bool:
    """Point each `$ref` into `$defs`, where no rewrite moves its target, or return False."""
    schemas = reachable(root)
    referring = [schema for schema in schemas if "$ref" in schema]
    if referring and any("$id" in schema for schema in schemas[1:]):
        return False  # Pointers below an `$id` start there.
    try:
        targets = [target(root, schema["$ref"]) for schema in referring]
    except LookupError:
        return False
    root["$defs"], names = {}, dict[int, str]()
    for schema, found in zip(referring, targets, strict=True):
        schema["$ref"] = "#"
        if found is not root:
            name = names.setdefault(id(found), str(len(names)))
            root["$defs"][name], schema["$ref"] = found, f"#/$defs/{name}"
    return True


def _rewrite(root: Schema, places: Places) -> None:
    for schema in reachable(root):
        # llguidance takes some annotations for assertions, and then cannot follow a recursion.
        for keyword in schema.keys() - {*_ASSERTIONS, *(_OF_THE_ROOT if schema is root else ())}:
            del schema[keyword]
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if schema.get("not") in ({}, True):
            del schema["not"]
            schema["enum"] = []
        for keyword, sign in _BOUNDS.items():
            if isinstance(bound := schema.get(keyword), int | float):
                schema[keyword] = sign * _LARGEST_BOUND if sign * bound > _LARGEST_BOUND else bound
    replace_one_ofs(root, places)
    replace_property_names(root, places)
