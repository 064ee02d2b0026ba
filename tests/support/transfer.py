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
        reload.start_reload(self.model)

    def receive_weights(self, update_info):
        weights = load_file(self._file)
        self.model.load_weights([(name, weights[name]) for name in update_info.names])

    def finish_weight_update(self):
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self):
        pass


class Worker(CPUWorker):
    """As the `worker_cls`, it makes each worker import this module."""

    def reload_weights(self, weights_path):
        """A GPU's worker refuses at this point when it is short of memory."""
        if weights_path.endswith("too-large"):
            raise RuntimeError("Updating weights layer by layer needs more memory.")
        super().reload_weights(weights_path=weights_path)


WeightTransferEngineFactory.register_engine("files", Files)
