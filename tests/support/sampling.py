"""The samplers as the manual defines them, in slow and plain Python."""

import math
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch

from completiond.core.planning.plan import PLAIN, Dry, Sampling, Xtc
from tests.support.wire import assert_close


def distribution(logits, sampling, ids, picked, opening=PLAIN, *, xtc_acts=True):
    """Each token's probability after `ids`, of which `picked` were picked since the prompt."""
    kept = penalised(logits, sampling, ids, picked, opening)
    if not kept:
        return None
    if not sampling.temperature:
        kept = {max(kept, key=kept.get): 0}
    else:
        kept = _filtered(kept, sampling, xtc_acts)
    shares = _softmax(kept, sampling.temperature or 1)
    return [shares.get(token, 0) for token in range(len(logits))]


def penalised(logits, sampling, ids, picked, opening):
    """The logits of the tokens that are still possible."""
    generated = ids[len(ids) - picked - opening.resumed :]
    seen = set(ids[-sampling.repetition_penalty_range :])
    repeats = dry_repeats(ids, sampling.dry) if sampling.dry else {}
    allowed = set(sampling.allowed_token_ids)
    kept, penalties = {}, {}
    for token, logit in enumerate(logits):
        text = [*generated, token]
        if (
            logit == -math.inf
            or (allowed and token not in allowed)
            or (not picked and opening.allowed and token not in opening.allowed)
            or (not picked and token in opening.banned)
            or (picked < sampling.min_tokens and token in sampling.stop_ids)
            or any(text[-len(word) :] == list(word) for word in sampling.bad_words)
        ):
            continue
        logit += sampling.logit_bias.get(token, 0)
        if token in seen and token != sampling.unpenalised_newline:
            logit *= sampling.repetition_penalty ** (-1 if logit > 0 else 1)
        if token in generated and token != sampling.unpenalised_newline:
            logit -= sampling.presence_penalty + sampling.frequency_penalty * generated.count(token)
        kept[token], penalties[token] = logit, 0
        if token in repeats and repeats[token] >= sampling.dry.allowed_length:
            excess = repeats[token] - sampling.dry.allowed_length
            penalties[token] = sampling.dry.multiplier * sampling.dry.base**excess
    least = min(penalties.values(), default=0)
    excesses = {token: penalty - least for token, penalty in penalties.items()}
    return {token: kept[token] - excess for token, excess in excesses.items() if excess <= 1000}


def dry_repeats(ids, dry):
    """For each token, the longest repeat that it would extend."""
    ids, repeats = ids[-dry.range :], {}
    for at, token in enumerate(ids):
        n = 0
        while n < at and ids[at - 1 - n] == ids[-1 - n] and ids[-1 - n] not in dry.breakers:
            n += 1
        if n and token not in dry.breakers:
            repeats[token] = max(n, repeats.get(token, 0))
    return repeats


def _filtered(kept, sampling, xtc_acts):
    temperature = 1 if sampling.temperature_last else sampling.temperature

    def only(keeps):
        return {token: logit for token, logit in kept.items() if keeps(token)}

    def up_to(mass, shares, key):
        total = 0
        for last in sorted(shares, key=key):
            total += shares[last]
            if total >= mass:
                break
        return only(lambda token: key(token) <= key(last))

    best = max(kept.values())
    if sampling.top_n_sigma:
        floor = best - sampling.top_n_sigma * statistics.pstdev(kept.values())
        kept = only(lambda token: kept[token] >= floor)
    kept = only(lambda token: math.exp((kept[token] - best) / temperature) >= sampling.min_p)
    if sampling.top_k:
        floor = sorted(kept.values(), reverse=True)[: sampling.top_k][-1]
        kept = only(lambda token: kept[token] >= floor)
    if sampling.top_p < 1:
        kept = up_to(sampling.top_p, _softmax(kept, temperature), lambda token: -kept[token])
    if sampling.typical_p < 1:
        shares = {token: p for token, p in _softmax(kept, temperature).items() if p}
        entropy = -sum(p * math.log(p) for p in shares.values())
        distances = {token: abs(-math.log(p) - entropy) for token, p in shares.items()}
        kept = up_to(sampling.typical_p, shares, lambda token: distances.get(token, math.inf))
    if sampling.xtc and xtc_acts:
        shares = _softmax(kept, temperature)
        above = [kept[token] for token in kept if shares[token] > sampling.xtc.threshold]
        least = min(above, default=math.inf)
        kept = only(lambda token: kept[token] <= least or token in sampling.xtc.kept)
    return kept


def _softmax(logits, temperature):
    best = max(logits.values())
    weights = {token: math.exp((logit - best) / temperature) for token, logit in logits.items()}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def assert_drawn_from(drawn, probabilities):
    """No impossible token, and frequencies that pass a chi-square test."""
    expected = torch.tensor(probabilities, dtype=torch.float64) * len(drawn)
    counts = torch.tensor(drawn).bincount(minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    common = expected >= 8
    cells = [*zip(counts[common], expected[common], strict=True)]
    cells.append((counts[~common].sum(), expected[~common].sum()))
    chi_square = sum((seen - due) ** 2 / due for seen, due in cells if due)
    assert common.sum() >= 2
    assert torch.special.gammaincc(common.sum() / 2, chi_square / 2) > 1e-4


def as_sampling(fields, kept=(2, 3, 14)):
    """For requests with no DRY breakers, whose only bad words are `custom_token_bans`.

    `kept` are the tiny model's EOS ids and its line break.
    """
    fields = dict(fields)
    dry = Dry(
        fields.pop("dry_multiplier", 0),
        fields.pop("dry_base", 1.75),
        fields.pop("dry_allowed_length", 2),
        fields.pop("dry_range", 0),
        fields.pop("dry_sequence_breakers", []),
    )
    xtc = Xtc(fields.pop("xtc_probability", 0), fields.pop("xtc_threshold", 0.1), kept)
    words = [[token] for token in fields.pop("custom_token_bans", [])]
    return Sampling(
        dry=dry if dry.multiplier else None,
        xtc=xtc if xtc.probability else None,
        bad_words=words,
        **fields,
    )


_FEW = {"temperature": 0, "logit_bias": dict.fromkeys([300, 301, 302], 40)}
_DRY = {"dry_multiplier": 2, "dry_sequence_breakers": []}
_XTC = {"xtc_probability": 1, "xtc_threshold": 0}
CERTAIN = [
    (_FEW, _DRY),
    (_FEW | _DRY, {"dry_range": 2}),
    (_FEW | {"repetition_penalty": 2, "frequency_penalty": 0.5}, {"repetition_penalty_range": 2}),
    ({"temperature": 0}, {"allowed_token_ids": [40, 41, 42], "custom_token_bans": [41]}),
    ({"temperature": 0, "repetition_penalty": 3, **_DRY}, {"allowed_token_ids": [300, 301]}),
    (_FEW | {"temperature": 2}, {"top_n_sigma": 1e-4}),
    (_FEW | {"temperature": 1.7, "min_p": 0.01}, {"typical_p": 1e-4}),
    (_FEW | {"temperature": 5, "temperature_last": True, "top_k": 2}, _XTC),
]
"""Fields, and further ones that change their outcome and leave one possible token at each step."""


def assert_certain_cases(server, right, prompt, count):
    """Sends them together, so that they share batches. Logprobs must stay raw."""

    def follow(fields):
        ids = list(prompt)
        for picked in range(count):
            logits = right.logits(ids)[-1].tolist()
            shares = distribution(logits, as_sampling(fields), ids, picked)
            if max(shares) < 1:
                return None
            ids.append(shares.index(1))
        return ids[len(prompt) :]

    def send(case):
        fields = {"max_tokens": count, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        return server.choice(prompt, **fields | case[0] | case[1])

    with ThreadPoolExecutor(len(CERTAIN)) as pool:
        choices = list(pool.map(send, CERTAIN))
    for (base, further), choice in zip(CERTAIN, choices, strict=True):
        assert choice["token_ids"] == follow(base | further) != follow(base), further
        raw = right.scores(prompt + choice["token_ids"])[-count:]
        assert_close(choice["logprobs"]["token_logprobs"], raw)
