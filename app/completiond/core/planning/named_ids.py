"""The ids whose logprobs a teacher gives, position by position, along a prompt."""

from itertools import chain

from completiond.core.errors import invalid
from completiond.core.planning.prompts import check_ids
from completiond.core.request.options import EngineLimits, NamedIds, RequestSettings

_FIELD = "prompt_logprob_token_ids"


def check_named_ids(
    named: NamedIds, length: int, settings: RequestSettings, limits: EngineLimits
) -> None:
    """`length` is the prompt's."""
    rows, count = named.rows, length - 1 - named.start
    if length >= limits.window:
        raise invalid(_FIELD, "needs a prompt that is shorter than the window.")
    if len(rows) != count or not rows:
        problem = "should have a row for each token after the one at `prompt_logprob_start`"
        raise invalid(_FIELD, f"{problem}, which makes {count}; got {len(rows)}.")
    most = settings.limit_logprobs(limits.max_logprobs)
    if not 0 < (width := max(map(len, rows))) <= most:
        raise invalid(_FIELD, f"takes 1 to {most} ids in a row, by `max_logprobs`; got {width}.")
    if width * count > (limit := settings.max_logprob_entries):
        raise invalid(_FIELD, f"is limited to {limit} ids; got {width * count}.")
    ids = [token for token in chain.from_iterable(rows) if token != -1]
    check_ids(_FIELD, ids, limits.vocab_size)
