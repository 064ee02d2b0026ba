"""Walk a JSON schema.

llguidance names what is malformed in a schema, so here a value of the wrong type is passed over.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
ANY_KEY, ITEM = object(), object()


def reachable(root: Schema) -> list[Schema]:
    """The root first. If a `$ref` cannot be followed, all definitions count as reachable."""
    found: dict[int, Schema] = {}
    stack = [root]
    defined = [*mapping(root, "$defs").values(), *mapping(root, "definitions").values()]
    while stack:
        if id(schema := stack.pop()) in found:
            continue
        found[id(schema)] = schema
        parts = [child for _, child in children(schema)] + [schema.get("propertyNames")]
        parts += [part for name in ("allOf", "anyOf", "oneOf") for part in listed(schema, name)]
        try:
            parts += [target(root, schema["$ref"])] if "$ref" in schema else []
        except LookupError:
            parts, defined = parts + defined, []
        stack += only_schemas(parts)[::-1]
    return list(found.values())


def operands(root: Schema, schema: Schema) -> Iterator[list[Schema]]:
    """A value must satisfy one schema of each of these lists. Raises as `target` does."""
    for keyword, value in schema.items():
        if keyword == "allOf":
            yield from ([member] for member in only_schemas(listed(schema, keyword)))
        elif keyword in ("anyOf", "oneOf"):
            yield only_schemas(listed(schema, keyword))
        elif keyword == "$ref":
            yield only_schemas([target(root, value)])


def children(schema: Schema) -> list[tuple[object, Schema]]:
    """The schemas of a value's parts, each with the key that it describes."""
    any_key = [schema.get("additionalProperties"), *mapping(schema, "patternProperties").values()]
    items = [schema.get("items"), schema.get("additionalItems")]
    items += listed(schema, "items") + listed(schema, "prefixItems")
    return [
        *(pair for pair in mapping(schema, "properties").items() if isinstance(pair[1], dict)),
        *((ANY_KEY, child) for child in only_schemas(any_key)),
        *((ITEM, child) for child in only_schemas(items)),
    ]


def target(root: Schema, reference: object) -> Any:
    """Raises LookupError unless it is a JSON pointer into this schema."""
    base, _, pointer = unquote(str(reference)).partition("#")
    anchor, *steps = pointer.split("/")
    if anchor or base not in ("", root.get("$id")):
        raise LookupError(reference)
    found: object = root
    for step in steps:
        if isinstance(found, dict):
            found = found[step.replace("~1", "/").replace("~0", "~")]
        elif isinstance(found, list) and step.isdecimal() and len(step) < 10:
            found = found[int(step)]
        else:
            raise LookupError(reference)
    return found


def only_schemas(values: Iterable[Any]) -> list[Schema]:
    return [value for value in values if isinstance(value, dict)]


def mapping(schema: Schema, keyword: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []
