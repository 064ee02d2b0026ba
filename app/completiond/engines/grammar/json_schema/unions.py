"""Turn `oneOf` into `anyOf`, which means the same where no value fits two branches.

A tag with a default is optional, so an object without it would fit every branch of a discriminated
union. Such tags become required.
"""

from itertools import combinations, product
from typing import Any

from completiond.core.request.subschemas import Schema, listed, mapping, reachable, target
from completiond.engines.grammar.json_schema.refusals import Places

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_DEPTH = 3
"""How far inside two objects a difference may lie."""


def replace_one_ofs(root: Schema, places: Places) -> None:
    """Raises ValueError. Nothing changes until all are judged, as they may share branches."""
    unions = [schema for schema in reachable(root) if listed(schema, "oneOf")]
    tagged: list[tuple[Schema, str]] = []
    for union in unions:
        branches = [_cases(root, branch) for branch in union["oneOf"]]
        for one, other in (pair for two in combinations(branches, 2) for pair in product(*two)):
            if (tag := _tag(root, one, other)) is not None:
                tagged += [(one, tag), (other, tag)]
            elif not _differ(root, one, other, _MAX_DEPTH):
                raise places.refusal(union, "oneOf", "has branches that may overlap")
    for schema, tag in tagged:
        schema.setdefault("type", "object")
        if tag not in (required := listed(schema, "required")):
            schema["required"] = [*required, tag]
    for union in unions:
        if "anyOf" in union:
            union["allOf"] = [*listed(union, "allOf"), {"anyOf": union.pop("oneOf")}]
        else:
            union["anyOf"] = union.pop("oneOf")


def _cases(root: Schema, schema: Any) -> list[Schema]:
    """Whatever fits the schema fits one of these."""
    found: list[Schema] = []
    seen, stack = set(), [schema]
    while stack:
        if id(schema := stack.pop()) in seen or schema is False:
            continue
        seen.add(id(schema))
        if not isinstance(schema, dict):
            found.append({})
        elif "$ref" in schema:
            stack.append(target(root, schema["$ref"]))
        elif schema.keys() & {"properties", "const", "enum"} or schema.get("type") == "string":
            found.append(schema)
        elif members := listed(schema, "oneOf") or listed(schema, "anyOf"):
            stack += members
        elif members := listed(schema, "allOf"):
            stack.append(members[-1])  # A subclass names its base first, and then its own keys.
        else:
            found.append(schema)
    return found


def _tag(root: Schema, one: Schema, other: Schema) -> str | None:
    """A key whose value tells two kinds of object apart."""
    if any(_types(schema, untyped={"object"}) != {"object"} for schema in (one, other)):
        return None
    these, those = mapping(one, "properties"), mapping(other, "properties")
    keys = [key for key in these if key in those and _all_differ(root, these[key], those[key], 0)]

    def rank(key: str) -> tuple[bool, bool]:
        is_required = key in listed(one, "required") and key in listed(other, "required")
        return is_required, all(_values(case) for case in _cases(root, these[key]))

    return max(keys, key=rank, default=None)


def _all_differ(root: Schema, one: Any, other: Any, depth: int) -> bool:
    pairs = product(_cases(root, one), _cases(root, other))
    return all(_differ(root, this, that, depth) for this, that in pairs)


def _differ(root: Schema, one: Schema, other: Schema, depth: int) -> bool:
    """Whether it is certain that no value fits both."""
    these, those = _values(one), _values(other)
    if these is not None and those is not None:
        return not any(value in those for value in these)
    every = set(_TYPES.values())
    if (common := _types(one, untyped=every) & _types(other, untyped=every)) != {"object"}:
        return not common
    return depth > 0 and any(
        _all_differ(root, _property(one, key), _property(other, key), depth - 1)
        for key in listed(one, "required") + listed(other, "required")
        if isinstance(key, str)
    )


def _property(schema: Schema, key: str) -> Any:
    rest = "patternProperties" in schema or schema.get("additionalProperties", True)
    return mapping(schema, "properties").get(key, rest)


def _values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return listed(schema, "enum") if "enum" in schema else None


def _types(schema: Schema, *, untyped: set[str]) -> set[str]:
    if (values := _values(schema)) is not None:
        return {_TYPES[type(value)] for value in values}
    names = listed(schema, "type") or [schema["type"]] if "type" in schema else untyped
    return {"number" if name == "integer" else str(name) for name in names}
