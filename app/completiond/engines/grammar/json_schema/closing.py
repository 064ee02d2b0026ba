"""Close the objects of a JSON schema, so that a model writes only the keys that it lists.

Several schemas can describe one object, through `allOf`, `$ref` or a branch of `anyOf`. Each of
them must then admit the keys of the others.
"""

from collections import defaultdict
from itertools import combinations, product

from completiond.core.request.subschemas import (
    ANY_KEY,
    ITEM,
    Schema,
    children,
    listed,
    mapping,
    only_schemas,
    operands,
    reachable,
)

_NAME_MORE_KEYS = (
    "const",
    "enum",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
)
_TOO_MANY_ITEMS = 2**16 - 1
_UNREACHABLE_ITEMS = 2**30
"""No window holds so many. Generators of schemas write the largest integer to mean no limit."""


def limit_item_counts(root: Schema) -> None:
    """llguidance spends memory on each item that an array may have, so settle huge counts first."""
    for schema, keyword in product(reachable(root), ("minItems", "maxItems")):
        if not isinstance(count := schema.get(keyword), int | float) or count < _TOO_MANY_ITEMS:
            continue
        if keyword == "minItems" or count < _UNREACHABLE_ITEMS:
            raise ValueError(f"its {keyword} should be below {_TOO_MANY_ITEMS}; got {count}.")
        del schema[keyword]


def close_objects(root: Schema) -> None:
    """Change it in place. A schema with a `$ref` that cannot be followed stays as it is."""
    schemas = reachable(root)
    try:
        partners = _partners(root, schemas)
    except LookupError:
        return
    closing = []
    for schema in schemas:
        if not mapping(schema, "properties") or "additionalProperties" in schema:
            continue
        others = list(partners[id(schema)].values())
        group = [schema, *others]
        keys = {key: True for part in group for key in mapping(part, "properties")}
        required = (key for part in group for key in listed(part, "required"))
        keys |= {key: True for key in required if isinstance(key, str)}
        if not any(_asks_for_more(part, len(keys)) for part in group) and not any(
            "patternProperties" in other for other in others
        ):
            closing.append((schema, keys))
    for schema, keys in closing:
        # The order of keywords decides that of keys in the output, so the two stay together.
        keywords = dict(schema)
        schema.clear()
        for keyword, value in keywords.items():
            if keyword == "properties":
                schema |= {"additionalProperties": False, "properties": keys | value}
            else:
                schema[keyword] = value


def _asks_for_more(schema: Schema, known: int) -> bool:
    least = schema.get("minProperties")
    return (
        schema.get("additionalProperties", False) is not False
        or schema.get("unevaluatedProperties", False) is not False
        or (isinstance(least, int | float) and least > known)
        or any(keyword in schema for keyword in _NAME_MORE_KEYS)
    )


def _partners(root: Schema, schemas: list[Schema]) -> defaultdict[int, dict[int, Schema]]:
    """For the id of each schema, the others that may describe the same value at the same time."""
    pairs: list[tuple[Schema, Schema]] = []

    def meet(these: list[Schema], those: list[Schema]) -> None:
        pairs.extend(product(these, those))

    for schema in schemas:
        groups = [_in_place(root, operand) for operand in operands(root, schema)]
        for these, those in combinations([[schema], *groups], 2):
            meet(these, those)
        if patterns := only_schemas(mapping(schema, "patternProperties").values()):
            known = only_schemas(mapping(schema, "properties").values())
            meet(_in_place(root, patterns), _in_place(root, known))
    partners: defaultdict[int, dict[int, Schema]] = defaultdict(dict)
    for one, other in pairs:  # The list grows meanwhile. Its order becomes the order of keys.
        if one is other or id(other) in partners[id(one)]:
            continue
        partners[id(one)][id(other)], partners[id(other)][id(one)] = other, one
        for (key, child), (other_key, other_child) in product(children(one), children(other)):
            if key == other_key or (ANY_KEY in (key, other_key) and ITEM not in (key, other_key)):
                meet(_in_place(root, [child]), _in_place(root, [other_child]))
    return partners


def _in_place(root: Schema, schemas: list[Schema]) -> list[Schema]:
    """These, and all that they apply to the same value."""
    found, stack = {}, schemas[::-1]
    while stack:
        if id(schema := stack.pop()) not in found:
            found[id(schema)] = schema
            stack += [member for operand in operands(root, schema) for member in operand][::-1]
    return list(found.values())
