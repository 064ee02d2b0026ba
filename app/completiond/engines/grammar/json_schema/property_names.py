"""Say with `properties` and `patternProperties` what `propertyNames` says."""

from typing import Any

from completiond.core.request.subschemas import Schema, listed, mapping, reachable, target
from completiond.engines.grammar.json_schema.refusals import Places, problem_with

_OF_STRINGS = {"type", "const", "enum", "pattern", "format", "minLength", "maxLength"}
_ANY_NAME = "^(?s:.){0,}$"
_FORMATS = {
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": "^[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])"
    "|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)$",
}


def replace_property_names(root: Schema, places: Places) -> None:
    """Raises ValueError."""
    for schema in reachable(root):
        if "propertyNames" in schema:
            try:
                _replace(schema, _cases(root, schema.pop("propertyNames")))
            except ValueError as error:
                raise places.refusal(schema, "propertyNames", str(error)) from None


def _replace(schema: Schema, cases: list[Schema]) -> None:
    patterns = [_pattern(case) for case in cases if not case.keys() & {"const", "enum"}]
    if _ANY_NAME in patterns:
        return
    if problem := cases and problem_with({"type": "string", "anyOf": cases}):
        raise ValueError(f"is refused: {problem}")
    properties, rest = mapping(schema, "properties"), schema.get("additionalProperties", True)
    if "patternProperties" in schema or (patterns and properties and isinstance(rest, dict)):
        raise ValueError("is not supported beside other rules for the same keys")

    properties = {
        name: value if any(_fits(name, case) for case in cases) else False
        for name, value in properties.items()
    }
    for case in cases:
        for name in [case.get("const"), *listed(case, "enum")]:
            if isinstance(name, str) and _fits(name, case):
                properties.setdefault(name, rest)
    pattern = patterns[0] if len(patterns) == 1 else "|".join(f"(?:{each})" for each in patterns)
    # llguidance reads the three together only if no other schema is applied between them.
    for keyword in ("properties", "additionalProperties"):
        schema.pop(keyword, None)
    if properties:
        schema["properties"] = properties
    if patterns and rest is not False:
        schema["patternProperties"] = {pattern: rest}
    schema["additionalProperties"] = False


def _cases(root: Schema, names: Any) -> list[Schema]:
    """A name must fit one of these, which refer to no other schema."""
    match names:
        case bool():
            return [{}] if names else []
        case {"$ref": reference, **others} if others in ({}, {"type": "string"}):
            return _cases(root, target(root, reference))
        case {"anyOf": [*members], **others} if others in ({}, {"type": "string"}):
            return [case for member in members for case in _cases(root, member)]
        case {"allOf": [member], **others} if others in ({}, {"type": "string"}):
            return _cases(root, member)
        case dict() if names.keys() <= _OF_STRINGS and names.get("type", "string") == "string":
            return [names]
    raise ValueError("should describe strings by an enum, a pattern or a length")


def _fits(name: str, case: Schema) -> bool:
    if "enum" in case and name not in listed(case, "enum"):
        return False
    return not problem_with(case | {"enum": [name]})


def _pattern(case: Schema) -> str:
    """llguidance takes one pattern for a key, and has no way to say that two must match."""
    least, most = case.get("minLength", 0), case.get("maxLength", "")
    lengths = f"^(?s:.){{{least},{most}}}$"
    if not case.keys() & {"pattern", "format"}:
        return lengths
    if lengths != _ANY_NAME:
        raise ValueError("may have a length, or a pattern or format, but not both")
    if (pattern := case.get("pattern", _FORMATS.get(str(case.get("format"))))) is None:
        raise ValueError(f"has a format other than {' or '.join(_FORMATS)}, and no pattern")
    return str(pattern)
