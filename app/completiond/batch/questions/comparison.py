"""The figures of `completiond compare` over the whole input."""

import json
import math
from collections.abc import Sequence
from typing import Any

from completiond.batch.questions.divergence import quantile
from completiond.batch.tally import Tally
from completiond.core.loglikelihood.units import bits, perplexity

_MEANS = {
    "nats": ("logprob", "token_count"),
    "nats_per_byte": ("logprob", "bytes"),
    "kl": ("kl", "token_count"),
    "same_top": ("same_top", "token_count"),
}
"""Each is the ratio of two sums over documents."""
_SHOWN = {
    "perplexity": ("perplexity", ".4f"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "kl": ("KL, mean", ".4g"),
    "kl_median": ("KL, median", ".3g"),
    "kl_p99": ("KL, 99th percentile", ".3g"),
    "same_top": ("same top token", ".2%"),
}


def count(tally: Tally, data: Sequence[dict[str, Any]], where: str) -> None:
    """`data` has one document's figures for each model."""
    tally.add(documents=1, tokens=data[0]["token_count"])
    for model, each in enumerate(data):
        for name, (above, below) in _MEANS.items():
            if above in each:
                x, n = each[above], each[below]
                sums = {"x": x, "n": n, "xx": x * x, "xn": x * n, "nn": n * n}
                tally.add(**{f"{model} {name} {part}": value for part, value in sums.items()})
        if "kl" in each:
            tally.add(**{f"{model} bin {at}": size for at, size in each["histogram"].items()})
            tally.enter(str(model), [[*passage, where] for passage in each["passages"]])


def figures(tally: Tally, labels: Sequence[str], fingerprints: Sequence[str]) -> dict[str, Any]:
    reference, *candidates = (
        {"model": label, "system_fingerprint": fingerprint} | _of_model(tally, at)
        for at, (label, fingerprint) in enumerate(zip(labels, fingerprints, strict=True))
    )
    counts = {name: tally.sums[name] for name in ("documents", "tokens", "errors")}
    return {"reference": reference, "candidates": candidates} | counts


def _of_model(tally: Tally, model: int) -> dict[str, Any]:
    nats, error = _mean(tally, model, "nats")
    per_byte, byte_error = _mean(tally, model, "nats_per_byte")
    own: dict[str, Any] = {"perplexity": (value := perplexity(nats, 1))}
    own["perplexity_error"] = error and value * error
    own |= {
        "bits_per_byte": bits(per_byte),
        "bits_per_byte_error": byte_error and bits(-byte_error),
    }
    if not model:
        return own
    own |= dict.fromkeys(("kl", "kl_error", "kl_median", "kl_p99", "same_top", "same_top_error"))
    if str(model) not in tally.leaders:  # It has another tokenizer.
        return own | {"perplexity": None, "perplexity_error": None, "passages": []}
    for name in ("kl", "same_top"):
        own[name], own[f"{name}_error"] = _mean(tally, model, name)
    start = f"{model} bin "
    bins = {name.removeprefix(start): n for name, n in tally.sums.items() if name.startswith(start)}
    own |= {"kl_median": quantile(bins, 0.5), "kl_p99": quantile(bins, 0.99)}
    worst = tally.leaders[str(model)]
    return own | {"passages": [{"kl": kl, "text": text, "where": at} for _, kl, text, at in worst]}


def _mean(tally: Tally, model: int, name: str) -> tuple[float, float | None]:
    """With its standard error. Documents are the samples, as their tokens are not independent."""
    x, n, xx, xn, nn = (
        tally.sums[f"{model} {name} {part}"] for part in ("x", "n", "xx", "xn", "nn")
    )
    mean, documents = x / (n := max(n, 1)), tally.sums["documents"]
    if documents < 2:
        return mean, None
    squares = max(xx - 2 * mean * xn + mean**2 * nn, 0)
    return mean, math.sqrt(squares * documents / (documents - 1)) / n


def show(figures: dict[str, Any]) -> None:
    print(f"{figures['tokens']} tokens in {figures['documents']} documents.")
    for at, model in enumerate([figures["reference"], *figures["candidates"]]):
        print(f"\n{'Candidate' if at else 'Reference'}: {model['model']}")
        for name, (title, form) in _SHOWN.items():
            if model.get(name) is not None:
                error = model.get(f"{name}_error")
                bar = "" if error is None else f" +/- {error:{form}}"
                print(f"  {title:20} {model[name]:{form}}{bar}")
        if passages := [each for each in model.get("passages", ()) if each["kl"]]:
            print("  The passages that differ most, with their mean KL:")
            for passage in passages:
                # A text must not bring its control characters to a terminal.
                text = json.dumps(passage["text"], ensure_ascii=False)
                text = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
                print(f"    {passage['kl']:.3g} in {passage['where']}: {text}")
