"""Write a context-free grammar as Lark that accepts the same strings under a greedy lexer.

llguidance runs a lexer under an Earley parser. The lexer is far faster, but it never gives a byte
back: `/[a-z.]+/ ".txt"` cannot end. Lexemes of one character are always right, and a grammar with
no recursion is right as a single lexeme. In between, every regular part starts as one lexeme, and
is split into its children for as long as the lexer might have to choose where it ends.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from completiond.engines.grammar.nodes import Node

MAX_ANALYSIS_STEPS = 500_000
"""Past this, every lexeme is one character, which needs no analysis but makes slower masks."""

_State = tuple[Node | None, int]
"""A place in a node: before its first child, between two of them, or at its end."""
_START, _END = (None, 0), (None, 1)


def to_lark(root: Node) -> str:
    split: set[Node] = set()
    steps = MAX_ANALYSIS_STEPS
    while True:
        automaton = _Automaton(root, split)
        conflicts = automaton.conflicts(steps)
        steps -= automaton.steps
        if steps < 0:
            return _write(root, None)
        if not conflicts:
            return _write(root, split)
        split |= conflicts


def _is_lexeme(node: Node, split: set[Node] | None) -> bool:
    if node.regular and not node.children:
        return True
    return node.regular and split is not None and node not in split


class _Automaton:
    """The orders in which lexemes can come, and some more: a node may return to any caller."""

    def __init__(self, root: Node, split: set[Node]) -> None:
        self.steps = 0
        self._jumps: defaultdict[_State, list[_State]] = defaultdict(list)
        self._moves: defaultdict[_State, list[tuple[Node, _State]]] = defaultdict(list)
        links: list[tuple[_State, Node, _State]] = [(_START, root, _END)]
        seen = set()
        while links:
            self.steps += 1
            before, node, after = links.pop()
            if _is_lexeme(node, split):
                self._moves[before].append((node, after))
                self._jumps[before] += [after] if node.nullable else []
                continue
            end = len(node.children) if node.kind == "sequence" else 1
            self._jumps[before] += [(node, 0), after] if node.least == 0 else [(node, 0)]
            self._jumps[node, end].append(after)
            if node not in seen:
                seen.add(node)
                self._jumps[node, end] += [] if node.most == 1 else [(node, 0)]
                for index, child in enumerate(node.children):
                    at = index if node.kind == "sequence" else 0
                    links.append(((node, at), child, (node, at + 1)))

    def conflicts(self, max_steps: int) -> set[Node]:
        """The lexemes that might take a byte that belongs to another."""
        found: set[Node] = set()
        start = frozenset([_START])
        pending: list[tuple[frozenset[_State], Node | None]] = [(start, None)]
        seen = set(pending)
        while pending and self.steps <= max_steps:
            states, previous = pending.pop()
            allowed = self._allowed(states)
            if previous and any(previous.extends & lexeme.first for lexeme in allowed):
                found.add(previous)
            for rivals in self._by_first_byte(allowed):
                following: list[tuple[frozenset[_State], Node | None]] = [
                    (frozenset(allowed[lexeme]), lexeme) for lexeme in rivals if lexeme.children
                ]
                if len(rivals) > 1:
                    found.update(lexeme for lexeme in rivals if lexeme.children)
                # Single characters end together, so the parser follows all of them at once.
                if after := [at for lexeme in rivals if lexeme.ranges for at in allowed[lexeme]]:
                    following.append((frozenset(after), None))
                pending += [item for item in following if item not in seen]
                seen.update(following)
        return found

    def _allowed(self, states: frozenset[_State]) -> dict[Node, list[_State]]:
        """The lexemes that may come next, and where each leads."""
        allowed = defaultdict(list)
        reached, stack = set(states), list(states)
        while stack:
            state = stack.pop()
            moves, jumps = self._moves.get(state, ()), self._jumps.get(state, ())
            self.steps += 1 + len(moves) + len(jumps)
            for lexeme, after in moves:
                allowed[lexeme].append(after)
            stack += [target for target in jumps if target not in reached]
            reached.update(jumps)
        return allowed

    def _by_first_byte(self, lexemes: dict[Node, list[_State]]) -> Iterator[list[Node]]:
        parts = [2**256 - 1]
        for first in {lexeme.first for lexeme in lexemes}:
            parts = [piece for part in parts for piece in (part & first, part & ~first) if piece]
        self.steps += len(parts) * len(lexemes) // 8  # A test of bits costs a fraction of a step.
        return ([lexeme for lexeme in lexemes if lexeme.first & part] for part in parts)


def _write(root: Node, split: set[Node] | None) -> str:
    """Each node gets a line of its own, since llguidance limits the depth of brackets."""
    names: dict[tuple[Node, bool], str] = {}
    pending: list[tuple[Node, bool]] = []

    def name(node: Node, in_lexeme: bool) -> str:
        if node.character or not (node.children or node.ranges):
            return json.dumps(node.character)
        key = (node, in_lexeme or _is_lexeme(node, split))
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
