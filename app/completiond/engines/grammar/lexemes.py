"""Write a context-free grammar as Lark that accepts the same strings under a greedy lexer.

llguidance runs a lexer under an Earley parser. The lexer is far faster, but it never gives a byte
back: `/[a-z.]+/ ".txt"` cannot end. Lexemes of one character are always right, and a grammar with
no recursion is right as a single lexeme. In between, every regular part starts as one lexeme, and
is split into its children for as long as the lexer might have to choose where it ends.
"""

from collections import defaultdict
from collections.abc import Iterator

from completiond.engines.grammar.lark import write_lark
from completiond.engines.grammar.merging import may_merge
from completiond.engines.grammar.nodes import Node, is_lexeme, reachable

MAX_ANALYSIS_STEPS = 500_000
"""Past this, every lexeme is one character, which needs no analysis but makes slower masks."""

_State = tuple[Node | None, int]
"""A place in a node: before its first child, between two of them, or at its end."""
_START, _END = (None, 0), (None, 1)


def to_lark(root: Node) -> str:
    # A lexer pays for every count that it might have reached, so the parser does such counting,
    # unless that would leave it with a loop over single characters.
    if counting := {node for node in reachable(root) if node.counts_ambiguously}:
        split = _splits(root, counting)
        if split is not None and all(node.most == 1 for node in split - counting):
            return write_lark(root, split)
    split = _splits(root, set())
    return to_lark_by_character(root) if split is None else write_lark(root, split)


def to_lark_by_character(root: Node) -> str:
    return write_lark(root, {node for node in reachable(root) if node.children})


def _splits(root: Node, split: set[Node]) -> set[Node] | None:
    """These nodes and all others that must be split, or None if that takes too long to find."""
    steps = MAX_ANALYSIS_STEPS
    while True:
        automaton = _Automaton(root, split)
        conflicts = automaton.conflicts(steps)
        steps -= automaton.steps
        if steps < 0:
            return None
        if not conflicts:
            return split
        split = split | conflicts


class _Automaton:
    """The orders in which lexemes can come, and some more: a node may return to any caller."""

    def __init__(self, root: Node, split: set[Node]) -> None:
        self.steps = 0
        self._jumps: defaultdict[_State, list[_State]] = defaultdict(list)
        self._moves: defaultdict[_State, list[tuple[Node, _State]]] = defaultdict(list)
        links: list[tuple[_State, Node, _State]] = [(_START, root, _END)]
        self._rules: set[Node] = set()
        while links:
            self.steps += 1
            before, node, after = links.pop()
            if is_lexeme(node, split):
                self._moves[before].append((node, after))
                self._jumps[before] += [after] if node.nullable else []
                continue
            end = len(node.children) if node.kind == "sequence" else 1
            self._jumps[before] += [(node, 0), after] if node.least == 0 else [(node, 0)]
            self._jumps[node, end].append(after)
            if node not in self._rules:
                self._rules.add(node)
                self._jumps[node, end] += [] if node.most == 1 else [(node, 0)]
                for index, child in enumerate(node.children):
                    at = index if node.kind == "sequence" else 0
                    links.append(((node, at), child, (node, at + 1)))

    def conflicts(self, max_steps: int) -> set[Node]:
        """The lexemes that might take a byte that belongs to another."""
        found: set[Node] = set()
        follow_themselves: set[Node] = set()
        start = frozenset([_START])
        pending: list[tuple[frozenset[_State], Node | None]] = [(start, None)]
        seen = set(pending)
        while pending and self.steps <= max_steps:
            states, previous = pending.pop()
            allowed = self._allowed(states)
            for lexeme in allowed:
                if previous and previous.extends & lexeme.first:
                    (follow_themselves if lexeme is previous else found).add(previous)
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
        follow_themselves -= found
        self.steps += 8 * len(self._rules) * len(follow_themselves)
        if self.steps > max_steps:
            return found
        return found | {
            lexeme for lexeme in follow_themselves if not may_merge(lexeme, self._rules)
        }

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
