"""Whether a lexeme that can follow itself may stay whole, although a greedy lexer joins the two.

In `(text | element)*` with `text ::= [^<]+`, two texts in a row parse just as well as one. Such
grammars are common, and one character at a time they are too ambiguous for the parser.
"""

from collections import defaultdict
from collections.abc import Callable

from completiond.engines.grammar.nodes import Node


def may_merge(lexeme: Node, rules: set[Node]) -> bool:
    """`rules` are the nodes whose children the parser sees."""
    if lexeme.kind != "repeat":
        return False
    # A bounded run of characters may instead take just the start of the next, which does no harm.
    if lexeme.most is not None and not (lexeme.children[0].ranges and lexeme.least <= 1):
        return False
    if lexeme.nullable:
        return True

    nullable = _nullable(rules)
    starts = _edge_paths(lexeme, rules, nullable, 1)
    ends = _edge_paths(lexeme, rules, nullable, -1)
    for rule in rules:
        if rule.kind == "sequence":
            ended = False
            for child in rule.children:
                if ended and child in starts:
                    return False
                ended = child in ends or (ended and nullable(child))
        elif rule.most != 1 and rule in starts and rule in ends:
            # Two turns of this loop become one, if both reach the lexeme by the same path.
            node = rule
            while node is not lexeme:
                bounded = node is not rule and node.most not in (1, None)
                if bounded or node.least > 1 or len(starts[node]) > 1 or starts[node] != ends[node]:
                    return False
                node = node.children[starts[node][0]]
    return True


def _nullable(rules: set[Node]) -> Callable[[Node], bool]:
    parents = defaultdict(set)
    for rule in rules:
        for child in rule.children:
            parents[child].add(rule)
    found = {node for node in parents if node.regular and node.nullable}
    pending = list(rules)
    while pending:
        rule = pending.pop()
        quantifier = all if rule.kind == "sequence" else any
        if rule not in found and (not rule.least or quantifier(c in found for c in rule.children)):
            found.add(rule)
            pending += parents[rule]
    return found.__contains__


def _edge_paths(
    lexeme: Node, rules: set[Node], nullable: Callable[[Node], bool], direction: int
) -> dict[Node, list[int]]:
    """The nodes that can start with the lexeme (or end, for -1), and through which children."""
    parents = defaultdict(list)
    for rule in rules:
        for index, child in list(enumerate(rule.children))[::direction]:
            parents[child].append((rule, index))
            if rule.kind == "sequence" and not nullable(child):
                break
    paths: dict[Node, list[int]] = {lexeme: []}
    pending = [lexeme]
    while pending:
        for rule, index in parents[pending.pop()]:
            pending += [] if rule in paths else [rule]
            paths.setdefault(rule, []).append(index)
    return paths
