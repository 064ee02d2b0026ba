"""A `worker_cls` for vLLM that logs what a model holds, and lets ranks on CPUs share experts."""

import json

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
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


def _all_gatherv(communicator, tensors, dim=0, sizes=None):
    by_rank = [None] * communicator.world_size
    torch.distributed.all_gather_object(by_rank, tensors, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def _reduce_scatterv(communicator, tensor, dim, sizes):
    torch.distributed.all_reduce(total := tensor.clone(), group=communicator.cpu_group)
    return total.split(sizes, dim)[communicator.rank_in_group]


# vLLM has these two collectives only for GPUs.
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
