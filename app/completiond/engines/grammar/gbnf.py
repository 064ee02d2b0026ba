"""Read llama.cpp's GBNF. A rule ends where the next begins, so line breaks may stand anywhere."""

import re
from collections import deque
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from completiond.engines.grammar import nodes
from completiond.engines.grammar.nodes import Node

_SPACE = r"(?:\s|\#[^\r\n]*+)*+"
_RULE = rf"(?P<rule>[\w-]++){_SPACE}::="
_TOKEN = re.compile(
    rf"""{_SPACE}(?:
        {_RULE}
        | (?P<name>[\w-]+)
        | "(?P<literal>(?:[^"\\]|\\.)*+)"
        | \[(?P<class>(?:[^]\\]|\\.)*+)]
        | \{{(?P<count>\s*+[0-9]++\s*+(?:,\s*+[0-9]*+\s*+)?)}}
        | (?P<sign>.)
        | \Z
    )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_CLASS_ITEM = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class _Token(NamedTuple):
    kind: str
    text: str


def is_gbnf(text: str) -> bool:
    return bool(re.match(_SPACE + _RULE, text))


def parse_gbnf(text: str) -> Node:
    """The `root` rule of a text that `is_gbnf`. Raises ValueError."""
    bodies: dict[str, deque[_Token]] = {}
    for match in _TOKEN.finditer(text):
        if match.lastgroup == "rule":
            body = bodies[match["rule"]] = deque()
        elif match["sign"] in ('"', "["):
            line = text.count("\n", 0, match.end()) + 1
            raise ValueError(f"the rule on line {line} has a '{match['sign']}' that is not closed.")
        elif match.lastgroup:
            body.append(_Token(match.lastgroup, match[match.lastgroup]))
    uses = {
        name: [token.text for token in body if token.kind == "name"]
        for name, body in bodies.items()
    }
    for name in ["root", *(name for names in uses.values() for name in names)]:
        if name not in bodies:
            raise ValueError(f"there is no rule '{name}'.")

    # The sorter gives out exactly the rules that reach no cycle, each after those that it uses.
    rules: dict[str, Node] = {}
    order = TopologicalSorter(uses)
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        rules |= {name: _body(name, bodies.pop(name), rules) for name in ready}
        order.done(*ready)
    rules |= {name: nodes.recursive_rule() for name in bodies}
    for name, body in bodies.items():
        rules[name].children = [_body(name, body, rules)]
    return rules["root"]


def _body(name: str, tokens: deque[_Token], rules: dict[str, Node]) -> Node:
    try:
        node = _choice(tokens, rules)
        if tokens:
            raise ValueError("a ')' that closes nothing")
    except ValueError as error:
        raise ValueError(f"the rule '{name}' has {error}.") from None
    return node


def _choice(tokens: deque[_Token], rules: dict[str, Node]) -> Node:
    options: list[list[Node]] = [[]]
    while tokens and tokens[0] != ("sign", ")"):
        if tokens[0] == ("sign", "|"):
            tokens.popleft()
            options.append([])
            continue
        items = _atom(tokens, rules)
        while tokens and (counts := _counts(tokens[0])):
            tokens.popleft()
            items = [nodes.repeat(nodes.sequence(items), *counts)]
        options[-1] += items
    return nodes.choice([nodes.sequence(items) for items in options])


def _atom(tokens: deque[_Token], rules: dict[str, Node]) -> list[Node]:
    match tokens.popleft():
        case "name", name:
            return [rules[name]]
        case "literal", text:
            return [nodes.characters(((code, code),)) for code in map(ord, _literal(text))]
        case "class", text:
            return [_class(text)]
        case "sign", ".":
            return [nodes.characters((), negated=True)]
        case "sign", "(":
            group = _choice(tokens, rules)
            if not tokens:
                raise ValueError("a '(' that is not closed")
            tokens.popleft()
            return [group]
        case other:
            raise ValueError(f"an unexpected '{other.text}'")


def _counts(token: _Token) -> tuple[int, int | None] | None:
    if token.kind != "count":
        return _REPEATS.get(token.text) if token.kind == "sign" else None
    bounds = token.text.split(",")
    least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1].strip() else None
    if most is not None and most < least:
        raise ValueError(f"a repetition {{{token.text}}} that ends before it starts")
    return least, most


def _literal(text: str) -> str:
    text = "".join(map(_character, re.findall(_CHARACTER, text, re.DOTALL)))
    try:
        # This joins the two halves in which JSON escapes a character above U+FFFF.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise ValueError("half of a surrogate pair") from None


def _class(text: str) -> Node:
    ranges = []
    for start, end in _CLASS_ITEM.findall(text.removeprefix("^")):
        low, high = ord(_character(start)), ord(_character(end or start))
        if high < low:
            raise ValueError(f"a range {start}-{end} that ends before it starts")
        ranges.append((low, high))
    node = nodes.characters(tuple(ranges), negated=text.startswith("^"))
    if not node.ranges:
        raise ValueError(f"a class [{text}] that holds no character")
    return node


def _character(written: str) -> str:
    if len(written) > 2 and (code := int(written[2:], 16)) <= nodes.LAST_CHARACTER:
        return chr(code)
    if len(written) == 2 and written[1] in _CONTROLS:
        return _CONTROLS[written[1]]
    if len(written) > 1 and written[1].isalnum():
        raise ValueError(f"an invalid escape {written}")
    return written[-1]
