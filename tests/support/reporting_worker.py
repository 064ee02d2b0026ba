"""A `worker_cls` for vLLM that logs what a model holds once it is loaded."""

import json

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        manager = self.model_runner.lora_manager._adapter_manager
        report = {
            "weights": [name for name, _ in manager.model.named_parameters()],
            "wrapped": list(manager.modules),
            "rank": manager.lora_config.max_lora_rank,
        }
        print("The worker holds", json.dumps(report), flush=True)
