"""Each check returns what it measured, or raises `CheckFailed`."""

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from completiond.check.client import CheckFailed, Client, Json

_PROMPTS = (
    "tea 🍵 in 東京 is served with",
    "the numbers are 1, 2, 3,",
    "def add(a, b):\n",
    "once upon a time",
    "the capital of the country is",
)
_PASSAGE = (
    "The keeper climbed the ninety steps each evening, trimmed the wick, and wrote the weather in "
    "a green book. On the night of the storm the glass fell faster than he had ever seen, and by "
    "midnight the sea stood level with the boathouse roof. He counted three ships beyond the reef. "
    "Two of them turned away when the beam found them, but the third came on, slowly and without "
    "lights, as if nobody were at the wheel. In the morning the water was flat and grey. He rowed "
    "out with his daughter, a coil of rope and a flask of coffee, and they found the deck swept "
    "clean, the table laid for four, and a cat asleep on the chart of a coast that neither of them "
    "knew. They towed the ship to the harbour, where it lay for a year before anyone claimed it."
)
_SAMPLES = 16
_TOKENS = 24


class Limits(NamedTuple):
    """Rounding moves logits with the shape of a batch, and more so in a narrower type."""

    gap: float
    """How far apart two computations of one logprob may be. A wrong row is off by several nats."""
    replays: int
    """How many of the samples must replay. With broken seeds, none does."""


def limits_for(model: Json) -> Limits:
    if model["deterministic"]:
        return Limits(0, _SAMPLES)
    known = {"float32": Limits(0.02, _SAMPLES - 1), "float16": Limits(0.25, _SAMPLES // 2)}
    return known.get(model["dtype"], Limits(1.0, _SAMPLES // 4))


def streams(client: Client, limits: Limits) -> str:
    for prompt, whole in _greedy(client, echo=True):
        streamed = client.streamed_choice(prompt, max_tokens=_TOKENS, temperature=0, echo=True)
        if _parted_at_a_tie(whole, streamed, limits):
            continue
        for name in ("text", "token_ids", "finish_reason"):
            _expect(streamed[name], whole[name], f"the streamed `{name}`")
        for name in ("tokens", "text_offset"):
            _expect(streamed["logprobs"][name], whole["logprobs"][name], f"the streamed `{name}`")
        return "equal; " + _compare(_scores(streamed)[1:], _scores(whole)[1:], limits)
    raise CheckFailed("every prompt gave other tokens when streamed")


def stops(client: Client, limits: Limits) -> str:
    for prompt, whole in _greedy(client):
        text, offsets = whole["text"], whole["logprobs"]["text_offset"]
        border = offsets[_TOKENS // 2] - offsets[0]
        stop = text[max(border - 2, 0) : border + 2]
        fields = {"max_tokens": _TOKENS, "temperature": 0, "stop": [stop]}
        stopped = [client.choice(prompt, **fields), client.streamed_choice(prompt, **fields)]
        if not stop or any(_parted_at_a_tie(whole, choice, limits) for choice in stopped):
            continue
        for choice in stopped:
            _expect(choice["text"], text.partition(stop)[0], f"the text before {stop!a}")
            _expect([choice["finish_reason"], choice["stop_reason"]], ["stop", stop], "the reason")
        return "cut at a stop that spans two tokens, streamed or not"
    raise CheckFailed("every prompt gave other tokens with a stop")


def offsets(client: Client, limits: Limits) -> str:
    prompt, choice = next(_greedy(client, echo=True))
    text, logprobs = choice["text"], choice["logprobs"]
    _expect(text[: len(prompt)], prompt, "the echo")
    starts = logprobs["text_offset"]
    _expect(starts, sorted(starts), "`text_offset`")
    for label, start in zip(logprobs["tokens"], starts, strict=True):
        # A tokenizer may put a space of its own before the first token.
        own = label if start else label.removeprefix(" ")
        if not label.startswith(("bytes:", "token_id:")):
            _expect(text[start : start + len(own)], own, f"the text at offset {start}")
    return f"{len(starts)} tokens lie where their offsets say"


def seeds(client: Client, limits: Limits) -> str:
    prompt, fields = _PROMPTS[3], {"max_tokens": _TOKENS, "temperature": 1}
    samples = client.complete(prompt, n=_SAMPLES, seed=secrets.randbits(32), **fields)["choices"]
    if len({sample["text"] for sample in samples}) < 2:
        raise CheckFailed("different seeds gave one text")
    passage = _passage(client)

    def replays(sample: Json) -> bool:
        # Prompts of many lengths come and go between the replays, so batches keep changing.
        client.choice(passage[: 2 + 7 * sample["index"]], max_tokens=1 + sample["index"] % 5)
        replay = client.choice(prompt, seed=sample["seed"], **fields)
        return bool(replay["token_ids"] == sample["token_ids"])

    with ThreadPoolExecutor(6) as pool:
        count = sum(pool.map(replays, samples))
    found = f"{count} of {_SAMPLES} samples of {_TOKENS} tokens replay (at least {limits.replays})"
    if count < limits.replays:
        raise CheckFailed(found)
    return found


def cached_scores(client: Client, limits: Limits) -> str:
    ids, salt = _passage(client), secrets.token_hex(8)
    fields = {"echo": True, "max_tokens": 0}
    cold = client.choice(ids, **fields)
    client.choice(ids[: len(ids) * 3 // 4], cache_salt=salt, **fields)
    reply = client.complete(ids, cache_salt=salt, **fields)
    found = _compare(_scores(reply["choices"][0])[1:], _scores(cold)[1:], limits)
    if details := reply["usage"]["prompt_tokens_details"]:  # `vllm_replies` leaves it out.
        found += f", with {details['cached_tokens']} of {len(ids)} tokens cached"
    return found


def generated_scores(client: Client, limits: Limits) -> str:
    ids = _passage(client)[:32]
    generated = client.choice(ids, max_tokens=_TOKENS, temperature=1)
    scored = client.choice(ids + generated["token_ids"], echo=True, max_tokens=0)
    return _compare(_scores(generated), _scores(scored)[len(ids) :], limits)


def _greedy(client: Client, **fields: Any) -> Iterator[tuple[str, Json]]:
    for prompt in _PROMPTS:
        yield prompt, client.choice(prompt, max_tokens=_TOKENS, temperature=0, **fields)


def _passage(client: Client) -> list[int]:
    return client.tokenize(_PASSAGE)[: min(client.model["max_model_len"] // 2, 160)]


def _scores(choice: Json) -> list[float]:
    scores: list[float] = choice["logprobs"]["token_logprobs"]
    return scores


def _parted_at_a_tie(one: Json, other: Json, limits: Limits) -> bool:
    """Beside other clients, two greedy runs may take different tokens of nearly equal logprob."""
    first = len(_scores(one)) - len(one["token_ids"])
    for at, (token, rival) in enumerate(zip(one["token_ids"], other["token_ids"], strict=False)):
        if token != rival:
            ours, theirs = _scores(one)[first + at], _scores(other)[first + at :]
            return not theirs or abs(ours - theirs[0]) <= limits.gap
    return False


def _compare(scores: list[float], expected: list[float], limits: Limits) -> str:
    _expect(len(scores), len(expected), "the number of logprobs")
    gap = max(abs(one - other) for one, other in zip(scores, expected, strict=True))
    found = f"logprobs differ by up to {gap:.2g} (limit {limits.gap:g})"
    if not gap <= limits.gap:
        raise CheckFailed(found)
    return found


def _expect(got: object, expected: object, what: str) -> None:
    if got != expected:
        raise CheckFailed(f"{what} is {got!a:.120} and should be {expected!a:.120}")


CHECKS = {
    "stream and whole reply": streams,
    "stops": stops,
    "offsets": offsets,
    "seeds under load": seeds,
    "cached and cold scores": cached_scores,
    "generated and scored": generated_scores,
}
