"""Say in one sentence which keyword of a JSON schema cannot be served, and where it stands."""

import json
import re
from collections.abc import Iterator
from typing import Any

import llguidance

from completiond.core.errors import shown
from completiond.core.request.subschemas import Schema, mapping, reachable

START = "start: %json "
_MAX_PATH_CHARS = 150
_ABOUT_OTHER_SCHEMAS = (
    *("$ref", "$defs", "definitions", "allOf", "anyOf", "oneOf", "properties", "items"),
    *("patternProperties", "additionalProperties", "prefixItems", "additionalItems"),
)


class Places:
    """Where the client wrote each part of a schema. Make it before anything moves."""

    def __init__(self, root: Schema) -> None:
        self._parents: dict[int, tuple[Any, Any, str]] = {}
        stack: list[Any] = [root]
        while stack:
            node = stack.pop()
            for step, child in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(child, dict | list):
                    # Holding the child keeps a later object from getting its id.
                    self._parents[id(child)] = (child, node, str(step))
                    stack.append(child)

    def refusal(self, schema: Schema, keyword: str, problem: str) -> ValueError:
        path, node = "", schema
        while id(node) in self._parents:
            _, node, step = self._parents[id(node)]
            path = "/" + step.replace("~", "~0").replace("/", "~1") + path
        return ValueError(f"its {keyword} at {shown('#' + path, _MAX_PATH_CHARS)} {problem}.")


def rules_of(schema: Schema) -> str:
    return START + json.dumps(schema)


def problem_with(schema: Schema) -> str:
    """Why llguidance refuses it, or nothing."""
    grammar = llguidance.LLMatcher.grammar_from_lark(rules_of(schema))
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    return _reason(messages[0]) if failed else ""


def explain(message: str, root: Schema, places: Places) -> ValueError:
    """llguidance names no place, so look for the smallest part that fails in the same way."""
    reason = _reason(message)
    for schema, keyword, part in _parts(root):
        if (found := problem_with(part)).startswith("Unimplemented keys"):
            return places.refusal(schema, keyword, "is not supported")
        if found and found in reason:
            return places.refusal(schema, keyword, f"is refused: {found}")
    if reason.startswith("oneOf"):
        return ValueError("it has a oneOf with branches that may overlap.")
    return ValueError(f"{reason}.")


def _parts(root: Schema) -> Iterator[tuple[Schema, str, Schema]]:
    """Each keyword alone, and then those that describe one value together."""
    schemas = reachable(root)
    own = [{k: v for k, v in each.items() if k not in _ABOUT_OTHER_SCHEMAS} for each in schemas]
    for schema, keywords in zip(schemas, own, strict=True):
        yield from ((schema, keyword, {keyword: value}) for keyword, value in keywords.items())
        for pattern in mapping(schema, "patternProperties"):
            yield schema, "patternProperties", {"pattern": pattern}
    for schema, keywords in zip(schemas, own, strict=True):
        keys = dict.fromkeys(mapping(schema, "properties"), True)
        yield schema, "schema", keywords | {"properties": keys}


def _reason(message: str) -> str:
    """Without the grammar and the regular expression, which llguidance quotes."""
    message = re.split(r"\n *\d+ \| ", message)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    message = message.rpartition("\nerror: ")[2].partition("\n  while processing")[0]
    return " ".join(message.split()).rstrip(".")
