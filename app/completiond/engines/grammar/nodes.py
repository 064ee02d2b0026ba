"""A grammar as a graph of expressions, each with the facts that a greedy lexer depends on.

Sets of characters are kept as bit sets of their first bytes in UTF-8, because llguidance's lexer
decides on one byte whether a lexeme goes on.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Literal

Ranges = tuple[tuple[int, int], ...]
LAST_CHARACTER = 0x10FFFF


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A rule that reaches no recursion is just its body, shared by all who name it."""

    kind: Literal["characters", "sequence", "choice", "repeat", "rule"]
    children: Sequence["Node"] = ()
    ranges: Ranges = ()
    least: int = 1
    most: int | None = 1
    regular: bool = True
    """Whether it reaches no recursion. The facts below hold only then."""
    nullable: bool = False
    counts_ambiguously: bool = False
    """Whether it holds a repeat up to a number, whose items can be told apart in several ways."""
    first: int = 0
    """What a match can start with."""
    extends: int = 0
    """What can follow a whole, non-empty match inside a longer one. It may hold too much."""
    alphabet: int = 0

    @property
    def character(self) -> str:
        """The one character that it stands for, or nothing."""
        is_one = len(self.ranges) == 1 and self.ranges[0][0] == self.ranges[0][1]
        return chr(self.ranges[0][0]) if is_one else ""


def is_lexeme(node: Node, split: set[Node]) -> bool:
    """Whether the parser sees it whole, if it sees the children of the nodes in `split`."""
    return node.regular and node not in split


def reachable(root: Node) -> set[Node]:
    found, stack = set(), [root]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.children
    return found


def recursive_rule() -> Node:
    """Its one child is set later, since that may lead back to it."""
    return Node("rule", regular=False)


@lru_cache(maxsize=2**16)
def characters(ranges: Ranges, *, negated: bool = False) -> Node:
    if not negated:
        ranges = tuple(_gaps(ranges))
    # Surrogates are not characters, and no regular expression may name one.
    ranges = tuple(_gaps((*ranges, (0xD800, 0xDFFF))))
    first = 0
    for low, high in ranges:
        first |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return Node("characters", ranges=ranges, first=first, alphabet=first)


def sequence(items: Sequence[Node]) -> Node:
    if len(items) == 1:
        return items[0]
    if not all(item.regular for item in items):
        parts: list[Node] = []
        for regular, group in groupby(items, lambda item: item.regular):
            run = list(group)
            parts += [sequence(run)] if regular else run
        return Node("sequence", parts, regular=False)
    node, ambiguous = Node("sequence", items, nullable=True), False
    for item in items:
        ambiguous |= bool((node.extends | (node.first if node.nullable else 0)) & item.first)
        node.extends = item.extends | (node.extends | item.first if item.nullable else 0)
        node.first |= item.first if node.nullable else 0
        node.nullable &= item.nullable
        node.alphabet |= item.alphabet
        node.counts_ambiguously |= item.counts_ambiguously
    if ambiguous:
        node.extends = node.alphabet
    return node


def choice(options: Sequence[Node]) -> Node:
    regular = _factored([option for option in options if option.regular])
    if recursive := [option for option in options if not option.regular]:
        recursive += [_regular_choice(regular)] if regular else []
        return Node("choice", recursive, regular=False) if len(recursive) > 1 else recursive[0]
    return _regular_choice(regular)


def repeat(item: Node, least: int, most: int | None) -> Node:
    if most == 0 or (item.regular and not item.alphabet):
        return sequence([])
    node = Node("repeat", [item], least=least, most=most, regular=item.regular)
    node.nullable = item.nullable or not least
    node.first, node.extends, node.alphabet = item.first, item.extends, item.alphabet
    node.counts_ambiguously = item.counts_ambiguously
    if most != 1 and item.extends & item.first:
        node.extends = item.alphabet
        node.counts_ambiguously |= most is not None
    elif most != 1 and (least != most or item.nullable):
        node.extends |= item.first
    return node


def _regular_choice(options: list[Node]) -> Node:
    # Once factored, options that start with a plain character all start with different ones.
    seen = 0
    for option in options:
        seen |= option.first if _items(option)[0].character else 0
    node, ambiguous = Node("choice"), False
    for option in options:
        ambiguous |= bool(seen & option.first) and not _items(option)[0].character
        seen |= option.first
        node.nullable |= option.nullable
        node.extends |= option.extends
        node.alphabet |= option.alphabet
        node.counts_ambiguously |= option.counts_ambiguously
    node.first = seen
    if ambiguous:
        node.extends = node.alphabet
    node.children = [option for option in options if not option.ranges]
    if ranges := tuple(span for option in options for span in option.ranges):
        node.children.append(characters(ranges))
    return node if len(node.children) > 1 else node.children[0]


def _factored(options: list[Node]) -> list[Node]:
    """Options that start alike as one. A long list of words so becomes a tree of short lists."""
    groups: dict[object, list[Node]] = {}
    for option in dict.fromkeys(options):
        head = _items(option)[0]
        groups.setdefault(head.character or head, []).append(option)
    factored = []
    for group in groups.values():
        if len(group) == 1:
            factored += group
            continue
        rows, shared = [_items(option) for option in group], 1
        while all(len(row) > shared and row[shared] is rows[0][shared] for row in rows):
            shared += 1
        rest = choice([sequence(row[shared:]) for row in rows])
        factored.append(sequence([*rows[0][:shared], rest]))
    return factored


def _items(node: Node) -> Sequence[Node]:
    return node.children if node.kind == "sequence" and node.children else [node]


def _gaps(ranges: Ranges) -> Iterable[tuple[int, int]]:
    start = 0
    for low, high in sorted(ranges):
        if start < low:
            yield start, low - 1
        start = max(start, high + 1)
    if start <= LAST_CHARACTER:
        yield start, LAST_CHARACTER
