"""The error for a sequence whose masks leave nothing to pick."""

from completiond.core.errors import CompletionError
from completiond.core.planning.plan import Opening, Sampling

NO_TOKEN_LEFT = "no_token_left"


def masking_fields(sampling: Sampling, opening: Opening) -> list[str]:
    """The request's fields that forbid tokens, other than a constraint and `min_tokens`."""
    masks = {
        "allowed_token_ids": sampling.allowed_token_ids,
        sampling.bad_words_field: sampling.bad_words,
        "banned_strings": opening.banned,
        "token_healing": opening.allowed,
    }
    return [field for field, mask in masks.items() if len(mask)]


def no_token_left(sampling: Sampling, opening: Opening) -> CompletionError:
    fields = masking_fields(sampling, opening)
    fields += [sampling.constraint.field] if sampling.constraint else []
    fields += ["min_tokens"] if sampling.min_tokens else []
    names = " and ".join(f"`{field}`" for field in fields)
    return CompletionError(
        f"No token is left to pick under {names}.", param=fields[0], code=NO_TOKEN_LEFT
    )
