"""Close the objects of a JSON schema, so that a model writes only the keys that it lists.

Several schemas can describe one object, through `allOf`, `$ref` or a branch of `anyOf`. Each of
them must then admit the keys of the others.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, product
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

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
_ANY_KEY, _ITEM = object(), object()


def limit_item_counts(root: Schema) -> None:
    """llguidance spends memory on each item that an array may have, so settle huge counts first."""
    with suppress(LookupError):
        for schema, keyword in product(_reachable(root), ("minItems", "maxItems")):
            if not isinstance(count := schema.get(keyword), int | float) or count < _TOO_MANY_ITEMS:
                continue
            if keyword == "minItems" or count < _UNREACHABLE_ITEMS:
                raise ValueError(f"its {keyword} should be below {_TOO_MANY_ITEMS}; got {count}.")
            del schema[keyword]


def close_objects(root: Schema) -> None:
    """Change it in place. A schema with a `$ref` that cannot be followed stays as it is."""
    try:
        schemas = _reachable(root)
        partners = _partners(root, schemas)
    except LookupError:
        return
    closing = []
    for schema in schemas:
        if not _mapping(schema, "properties") or "additionalProperties" in schema:
            continue
        others = list(partners[id(schema)].values())
        group = [schema, *others]
        keys = {key: True for part in group for key in _mapping(part, "properties")}
        required = (key for part in group for key in _list(part, "required"))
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


def _asks_for_more(schema: Schema, listed: int) -> bool:
    least = schema.get("minProperties")
    return (
        schema.get("additionalProperties", False) is not False
        or schema.get("unevaluatedProperties", False) is not False
        or (isinstance(least, int | float) and least > listed)
        or any(keyword in schema for keyword in _NAME_MORE_KEYS)
    )


def _reachable(root: Schema) -> list[Schema]:
    found, stack = {}, [root]
    while stack:
        if id(schema := stack.pop()) not in found:
            found[id(schema)] = schema
            stack += [member for operand in _operands(root, schema) for member in operand]
            stack += [child for _, child in _children(schema)]
    return list(found.values())


def _partners(root: Schema, schemas: list[Schema]) -> defaultdict[int, dict[int, Schema]]:
    """For the id of each schema, the others that may describe the same value at the same time."""
    pairs: list[tuple[Schema, Schema]] = []

    def meet(these: list[Schema], those: list[Schema]) -> None:
        pairs.extend(product(these, those))

    for schema in schemas:
        operands = [_in_place(root, operand) for operand in _operands(root, schema)]
        for these, those in combinations([[schema], *operands], 2):
            meet(these, those)
        if patterns := _schemas(_mapping(schema, "patternProperties").values()):
            listed = _schemas(_mapping(schema, "properties").values())
            meet(_in_place(root, patterns), _in_place(root, listed))
    partners: defaultdict[int, dict[int, Schema]] = defaultdict(dict)
    for one, other in pairs:  # The list grows meanwhile. Its order becomes the order of keys.
        if one is other or id(other) in partners[id(one)]:
            continue
        partners[id(one)][id(other)], partners[id(other)][id(one)] = other, one
        for (key, child), (other_key, other_child) in product(_children(one), _children(other)):
            if key == other_key or (_ANY_KEY in (key, other_key) and _ITEM not in (key, other_key)):
                meet(_in_place(root, [child]), _in_place(root, [other_child]))
    return partners


def _in_place(root: Schema, schemas: list[Schema]) -> list[Schema]:
    """These, and all that they apply to the same value."""
    found, stack = {}, schemas[::-1]
    while stack:
        if id(schema := stack.pop()) not in found:
            found[id(schema)] = schema
            stack += [member for operand in _operands(root, schema) for member in operand][::-1]
    return list(found.values())


def _operands(root: Schema, schema: Schema) -> Iterator[list[Schema]]:
    """A value must satisfy one schema of each of these lists."""
    for keyword, value in schema.items():
        if keyword == "allOf":
            yield from ([member] for member in _schemas(_list(schema, keyword)))
        elif keyword in ("anyOf", "oneOf"):
            yield _schemas(_list(schema, keyword))
        elif keyword == "$ref":
            yield _schemas([_target(root, str(value))])


def _children(schema: Schema) -> list[tuple[object, Schema]]:
    """The schemas of a value's parts, each with the key that it describes."""
    any_key = [schema.get("additionalProperties"), *_mapping(schema, "patternProperties").values()]
    items = [schema.get("items"), schema.get("additionalItems")]
    items += _list(schema, "items") + _list(schema, "prefixItems")
    return [
        *(
            (key, child)
            for key, child in _mapping(schema, "properties").items()
            if _schemas([child])
        ),
        *((_ANY_KEY, child) for child in _schemas(any_key)),
        *((_ITEM, child) for child in _schemas(items)),
    ]


def _target(root: Schema, reference: str) -> object:
    base, _, pointer = unquote(reference).partition("#")
    anchor, *steps = pointer.split("/")
    if anchor or base not in ("", root.get("$id")):
        raise LookupError(reference)
    found: object = root
    for step in steps:
        if not isinstance(found, dict | list):
            raise LookupError(reference)
        members = found if isinstance(found, dict) else {str(i): x for i, x in enumerate(found)}
        found = members[step.replace("~1", "/").replace("~0", "~")]
    return found


# llguidance names what is malformed in a schema, so here a value of the wrong type is passed over.


def _schemas(values: Any) -> list[Schema]:
    return [value for value in values if isinstance(value, dict)]


def _mapping(schema: Schema, keyword: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _list(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
