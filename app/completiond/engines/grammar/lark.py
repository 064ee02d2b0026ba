"""Write a graph of nodes in llguidance's Lark, where a name in capitals is a lexeme."""

import json
from itertools import groupby

from completiond.engines.grammar.nodes import Node, is_lexeme


def write_lark(root: Node, split: set[Node]) -> str:
    """Each node gets a line of its own, since llguidance limits the depth of brackets."""
    names: dict[tuple[Node, bool], str] = {}
    pending: list[tuple[Node, bool]] = []

    def name(node: Node, in_lexeme: bool) -> str:
        if node.character or not (node.children or node.ranges):
            return json.dumps(node.character)
        key = (node, in_lexeme or is_lexeme(node, split))
        if key not in names:
            names[key] = f"{'T' if key[1] else 'r'}{len(names)}"
            pending.append(key)
        return names[key]

    lines = [f"start: {name(root, False)}"]
    while pending:
        node, in_lexeme = pending.pop()
        parts = []
        joins = in_lexeme and node.kind == "sequence"
        for plain, run in groupby(node.children, lambda child: bool(child.character)):
            if plain and joins:
                parts.append(json.dumps("".join(child.character for child in run)))
            else:
                parts += [name(child, in_lexeme) for child in run]
        lines.append(f"{names[node, in_lexeme]}: {_expression(node, parts)}")
    return "\n".join(lines)


def _expression(node: Node, parts: list[str]) -> str:
    if node.kind == "characters":
        return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges) + "]/"
    if node.kind == "repeat":
        return f"{parts[0]}{{{node.least},{node.most or ''}}}"
    return (" | " if node.kind == "choice" else " ").join(parts)
