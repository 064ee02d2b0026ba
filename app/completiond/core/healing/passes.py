"""Lay a prompt's stems out as passes of the engine that can all run in the same step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from completiond.core.choices.events import FLOOR
from completiond.core.healing.stems import Healing, Path
from completiond.core.tokens.vocabulary import Vocabulary

_NO_TOKENS = np.empty(0, np.int64)


class Pass(NamedTuple):
    """The arguments of an engine's `score_named`."""

    ids: list[int]
    start: int
    named: NDArray[np.int64]


class Branch(NamedTuple):
    """The spellings with one stem, or else one spelling that ends exactly where the prompt does."""

    path: Path
    path_logprobs: list[float]
    rest: bytes = b""
    tokens: NDArray[np.int64] = _NO_TOKENS
    """Those that hold `rest` and more."""
    logprobs: NDArray[np.float32] = np.zeros(1, np.float32)
    """One for each spelling."""

    @property
    def weights(self) -> NDArray[np.float64]:
        """Here, as everywhere in healing, weights are logarithms."""
        return self.logprobs.astype(np.float64) + sum(self.path_logprobs)


class Tree:
    """A node is a path after which some token's logprob is needed. One pass scores each node."""

    def __init__(self, healing: Healing, vocabulary: Vocabulary, size: int) -> None:
        """`size` is the model's vocabulary, which may lack the tokenizer's last ids."""
        self._healing = healing
        self._beyond: dict[Path, NDArray[np.int64]] = {}
        exact = [healing.own]
        for stem, rest in healing.stems.items():
            if max(stem, default=0) < size:
                beyond = vocabulary.beyond(rest)
                self._beyond[stem] = beyond[beyond < size]
                equal = (t for t in vocabulary.within(rest) if vocabulary.bytes[t] == rest)
                exact += [(*stem, token) for token in equal if token < size]
        self._exact = list(dict.fromkeys(exact))
        self._children: defaultdict[Path, list[int]] = defaultdict(list)
        paths = [*self._exact, *self._beyond]
        for step in dict.fromkeys(step for path in paths for step in _steps(path)):
            self._children[step[:-1]].append(step[-1])
        self._runs: list[list[Path]] = []
        unscored = dict.fromkeys([*self._children, *self._beyond])
        for last in sorted(unscored, key=len, reverse=True):
            if last in unscored:
                self._runs.append([node for node in [(), *_steps(last)] if node in unscored])
                unscored = {node: None for node in unscored if node not in self._runs[-1]}

    def __len__(self) -> int:
        return len(self._runs)

    def passes(self) -> Iterator[Pass]:
        context, own, _ = self._healing
        for run in self._runs:
            rows = [(self._children[node], self._beyond.get(node, _NO_TOKENS)) for node in run]
            named = np.zeros((len(rows), max(len(a) + len(b) for a, b in rows)), np.int64)
            for padded, (children, beyond) in zip(named, rows, strict=True):
                padded[: len(children)] = children
                padded[len(children) : len(children) + len(beyond)] = beyond
            # An engine scores only the places of given tokens, so any token holds the last place.
            yield Pass([*context, *run[-1], own[-1]], len(context) + len(run[0]) - 1, named)

    def branches(self, results: Sequence[NDArray[np.float32]]) -> list[Branch]:
        """From the logprobs of `passes`. The prompt's own spelling comes first."""
        of_step: dict[Path, float] = {}
        of_beyond = {}
        for run, result in zip(self._runs, results, strict=True):
            for node, row in zip(run, result, strict=True):
                children, beyond = self._children[node], self._beyond.get(node, _NO_TOKENS)
                row = np.maximum(row[: len(children) + len(beyond)], FLOOR)
                of_step |= {(*node, token): float(row[at]) for at, token in enumerate(children)}
                of_beyond[node] = row[len(children) :]

        def along(path: Path) -> list[float]:
            return [of_step[step] for step in _steps(path)]

        return [Branch(path, along(path)) for path in self._exact] + [
            Branch(stem, along(stem), self._healing.stems[stem], tokens, of_beyond[stem])
            for stem, tokens in self._beyond.items()
            if len(tokens)
        ]


def _steps(path: Path) -> list[Path]:
    """The path up to and including each of its tokens."""
    return [path[:end] for end in range(1, len(path) + 1)]
