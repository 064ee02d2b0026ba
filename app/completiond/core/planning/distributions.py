"""A request for the whole distribution at a prompt's last positions, for `completiond compare`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from completiond.core.errors import invalid
from completiond.core.planning.plan import CacheNamespace
from completiond.core.planning.prompts import check_ids
from completiond.core.planning.validation import Validator
from completiond.core.request.completion import TokenIds
from completiond.core.request.fields import Fields, Text

_ENTRY_BYTES = 24
"""What vLLM holds on the GPU for one logprob, with its id. Counting it all bounds that memory."""


class _Request(Fields):
    model: Text | None = None
    token_ids: TokenIds
    start: int = Field(ge=1)


@dataclass(frozen=True, slots=True)
class DistributionsPlan:
    ids: list[int]
    start: int
    """The first position whose distribution is wanted."""
    reply_bytes: int
    namespace: CacheNamespace


def plan_distributions(validator: Validator, fields: Mapping[str, Any]) -> DistributionsPlan:
    request, limits = _Request.parse(fields), validator.limits
    for name, _ in request.unknown():
        raise invalid(name, "is not a field of this route.")
    validator.check_model(request.model)
    ids, start, most = request.token_ids, request.start, limits.window_for_entropy
    if not start < len(ids) <= most:
        raise invalid("token_ids", f"should have {start + 1} to {most} ids; got {len(ids)}.")
    check_ids("token_ids", ids, limits.vocab_size)
    entries = (len(ids) - start) * limits.vocab_size
    if entries > (most := validator.settings.max_logprob_entries):
        raise invalid("start", f"makes {entries} logprobs, and a reply is limited to {most}.")
    return DistributionsPlan(ids, start, entries * _ENTRY_BYTES, CacheNamespace())
