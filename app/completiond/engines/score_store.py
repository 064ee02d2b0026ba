"""Prompt logprobs by token prefix: a radix tree, bounded in bytes, least recently used out."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from completiond.core.tokens.tokenizer import common_prefix
from completiond.engines.base import Rows

_NODE_BYTES = 1024  # A node's Python objects, beside its arrays.


@dataclass(eq=False, slots=True)
class _Node:
    rows: Rows
    siblings: dict[Hashable, "_Node"]
    key: Hashable
    children: dict[Hashable, "_Node"] = field(default_factory=dict)


class ScoreStore:
    """One tree for each namespace, width and first token. A wide one also answers for narrow ones.

    Paths are touched from leaf to root, so the least recently used node is always a leaf.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._roots: dict[Hashable, _Node] = {}
        self._sizes: OrderedDict[_Node, int] = OrderedDict()
        self._widths: set[int] = set()

    def find(self, ids: list[int], top_k: int, namespace: Hashable) -> list[Rows]:
        """The longest known run of rows from position 1, up to the one after the prompt."""
        best: list[tuple[_Node, int]] = []
        for width in sorted(self._widths):
            path = self._walk((namespace, width, ids[0]), ids[1:]) if width >= top_k else []
            if path and (not best or _length(path) > _length(best)):
                best = path
        self._touch([node for node, _ in best])
        found = [node.rows[:used].narrowed(top_k) for node, used in best]
        if best and _length(best) == len(ids) - 1:
            found += _greedy_row(*best[-1], top_k)
        return found

    def add(self, first: int, rows: Rows, namespace: Hashable) -> None:
        """Keep the rows from position 1 of the prompt that starts with the token `first`."""
        if _size(rows) > self.max_bytes:
            return  # It would push out everything else, and then itself.
        width = rows.ids.shape[1] - 1
        self._widths.add(width)
        siblings = self._roots
        key: Hashable = (namespace, width, first)
        path = self._walk(key, rows.ids[:, 0].tolist())
        nodes = [node for node, _ in path]
        if rest := rows[_length(path) :]:
            if path:
                nodes[-1] = self._split(*path[-1])
                siblings, key = nodes[-1].children, int(rest.ids[0, 0])
            siblings[key] = _Node(Rows.join([rest]), siblings, key)
            nodes.append(self._weigh(siblings[key]))
        self._touch(nodes)
        while self.bytes > self.max_bytes:
            leaf, size = self._sizes.popitem(last=False)
            del leaf.siblings[leaf.key]
            self.bytes -= size

    def _walk(self, key: Hashable, tokens: list[int]) -> list[tuple[_Node, int]]:
        """The nodes along `tokens`, each with how many of its rows agree."""
        path = []
        node, at = self._roots.get(key), 0
        while node:
            own = node.rows.ids[:, 0].tolist()
            used = common_prefix(own, tokens[at : at + len(own)])
            path.append((node, used))
            at += used
            node = node.children.get(tokens[at]) if used == len(own) and at < len(tokens) else None
        return path

    def _split(self, node: _Node, used: int) -> _Node:
        """The node that ends after `used` rows. A root may be left with none."""
        if used == len(node.rows):
            return node
        head = _Node(Rows.join([node.rows[:used]]), node.siblings, node.key)
        head.siblings[head.key] = head
        node.rows = Rows.join([node.rows[used:]])
        node.siblings, node.key = head.children, int(node.rows.ids[0, 0])
        head.children[node.key] = self._weigh(node)
        return self._weigh(head)

    def _weigh(self, node: _Node) -> _Node:
        size = _size(node.rows)
        self.bytes += size - self._sizes.get(node, 0)
        self._sizes[node] = size
        return node

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._sizes.move_to_end(node)


def _size(rows: Rows) -> int:
    return _NODE_BYTES + sum(array.nbytes for array in rows.arrays)


def _length(path: list[tuple[_Node, int]]) -> int:
    return sum(used for _, used in path)


def _greedy_row(node: _Node, used: int, top_k: int) -> list[Rows]:
    """The likeliest tokens after a prefix are the same whichever token followed it."""
    following = [node.rows[used:], *(child.rows for child in islice(node.children.values(), 1))]
    columns = [1, *range(1, top_k + 1)]
    found = [rows[:1] for rows in following if rows][:1]
    return [
        Rows(
            row.ids[:, columns],
            row.logprobs[:, columns],
            np.ones(1, np.int32),
            row.entropy_and_boundary,
        )
        for row in found
    ]
