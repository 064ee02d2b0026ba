"""Temperature and the filters, on the weights of spellings as if those were logits.

The rules are those of `engines/sampling/filters.py`. These run on the event loop, where torch would
start a second team of threads, and slow the embedded engine's.
"""

import numpy as np
from numpy.typing import NDArray

from completiond.core.planning.plan import Sampling

Floats = NDArray[np.float64]


def filtered(weights: Floats, sampling: Sampling) -> Floats:
    """The weights, less the greatest, with -inf for those that a filter before XTC drops."""
    weights = weights - float(weights.max())
    temperature = _filter_temperature(sampling)
    if sampling.top_n_sigma:
        weights[weights < -sampling.top_n_sigma * weights[weights > -np.inf].std()] = -np.inf
    if sampling.min_p:
        weights[weights < np.log(sampling.min_p) * temperature] = -np.inf
    if 0 < sampling.top_k < len(weights):
        weights[weights < np.partition(weights, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        weights[_beyond(-weights, softmax(weights, temperature), sampling.top_p)] = -np.inf
    if sampling.typical_p < 1:
        shares, possible = softmax(weights, temperature), weights > -np.inf
        mean = (shares[possible] * weights[possible]).sum()
        weights[_beyond(np.abs(weights - mean), shares, sampling.typical_p)] = -np.inf
    return weights


def top_choices(weights: Floats, sampling: Sampling, threshold: float) -> NDArray[np.bool_]:
    """What XTC may drop: all that are above the threshold, but for the least of them."""
    above = softmax(weights, _filter_temperature(sampling)) > threshold
    least: float = weights[above].min(initial=np.inf)
    return weights > least


def softmax(weights: Floats, temperature: float = 1.0) -> Floats:
    shares: Floats = np.exp((weights - weights.max()) / temperature)
    shares /= shares.sum()
    return shares


def _filter_temperature(sampling: Sampling) -> float:
    return 1.0 if sampling.temperature_last else sampling.temperature


def _beyond(keys: Floats, shares: Floats, mass: float) -> NDArray[np.bool_]:
    """Those that are not needed to reach a mass, when they are taken by rising key."""
    order = keys.argsort()
    reached = shares[order].cumsum()
    last: float = keys[order[reached.searchsorted(mass * reached[-1])]]
    return keys > last
