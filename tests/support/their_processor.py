"""An operator's own logits processor, for vLLM's V1 runner."""

from vllm.v1.sample.logits_processor import LogitsProcessor


class Ban302(LogitsProcessor):
    def __init__(self, *_):
        pass

    def is_argmax_invariant(self):
        return False

    def update_state(self, _):
        pass

    def apply(self, logits):
        logits[:, 302] = -float("inf")
        return logits
