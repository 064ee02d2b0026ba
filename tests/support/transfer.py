"""A back end for vLLM's weight transfers that reads files, where NCCL would need two GPUs."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import reload
from vllm.v1.worker.cpu_worker import CPUWorker


@dataclass
class Connection(base.WeightTransferInitInfo):
    file: str


@dataclass
class Part(base.WeightTransferUpdateInfo):
    names: list[str]


class Files(base.WeightTransferEngine):
    init_info_cls, update_info_cls = Connection, Part

    def init_transfer_engine(self, init_info):
        self._file = init_info.file

    def start_weight_update(self):
        (getattr(reload, "start_reload", None) or reload.initialize_layerwise_reload)(self.model)

    def receive_weights(self, update_info):
        weights = load_file(self._file)
        self.model.load_weights([(name, weights[name]) for name in update_info.names])

    def finish_weight_update(self):
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(self.model, self.model_config, self.device)
        else:
            reload.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self):
        pass


class Worker(CPUWorker):
    """As the `worker_cls`, it makes each worker import this module."""


WeightTransferEngineFactory.register_engine("files", Files)
