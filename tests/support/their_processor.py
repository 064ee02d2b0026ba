"""An operator's own logits processor."""

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Ban302(LogitsProcessor):
    def __init__(self, *_, **__):
        pass

    def add_request(self, req_idx, sampling_params):
        return True

    def apply(self, logits, ctx):
        logits[:, 302] = -float("inf")
        return logits
