"""Which tokens of a prompt, and of its suffix, a request asks to have cut."""

from dataclasses import dataclass

from completiond.core.errors import invalid
from completiond.core.request import CompletionRequest

_CAUSES = ("truncate_prompt_tokens", "keep_first_tokens", "truncation_length")


@dataclass(frozen=True)
class Truncation:
    field: str
    """The one that asked for it."""
    most: int | None
    """Of the prompt's own tokens."""
    room: int
    """For everything that the model sees before it generates."""
    first: int | None
    right: bool

    @classmethod
    def of(cls, request: CompletionRequest, window: int, max_tokens: int) -> "Truncation | None":
        most, first = request.truncate_prompt_tokens, request.keep_first_tokens
        if most == 0:
            raise invalid("truncate_prompt_tokens", "should be -1 or at least 1; got 0.")
        if not (field := next((n for n in _CAUSES if getattr(request, n) is not None), None)):
            return None
        room = min(request.truncation_length or window, window) - abs(max_tokens)
        right = request.truncation_side == "right"
        return cls(field, None if most == -1 else most, room, first, right)

    def suffix_length(self, prompt: int, suffix: int, added: int) -> int:
        """The suffix has what the prompt leaves, and they share the room if both are long."""
        room = self.room - added
        left = room - min(prompt, self.most or room - room // 2)
        return min(suffix, left) if left > 0 else suffix

    def removed(self, length: int, added: int) -> range:
        keep = self.most or self.room - added
        if not 0 < keep < length:
            return range(0)
        if self.right:
            return range(keep, length)
        if self.first is None:
            return range(length - keep)
        first = self.first if self.first < keep else keep // 2
        # While a text grows within one step, the same tokens stay, and the engine has them cached.
        step = 1 << (max((keep - first) // 4, 1).bit_length() - 1)
        return range(first, first + -((keep - length) // step) * step)
