"""vLLM's engine cores, started by a supervisor for several request processes to share."""

import threading
from typing import Any

from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
from vllm.v1.executor import Executor

from completiond.engines.children import Children
from completiond.engines.vllm.compat import server
from completiond.engines.vllm.compat.repair import Repair

_LAUNCH = Repair("only its own command starts one engine for several request processes")
_UTILS = "vllm.v1.engine.utils"


class Cores:
    """Making one blocks until the model is loaded."""

    def __init__(self, config: Any, processes: int) -> None:
        maybe_register_config_serialize_by_value()
        listeners = _LAUNCH.find(f"{_UTILS}:bind_engine_zmq_listeners")(config, processes)
        self._listeners = listeners
        launch = _LAUNCH.find(f"{_UTILS}:launch_core_engines")
        with launch(config, Executor.get_class(config), True, listeners.addresses) as launched:
            self._manager, self._coordinator = launched.engine_manager, launched.coordinator
        self.pids = server.pids_of(self._manager, self._coordinator)
        self._children = Children()
        self._children.adopt(self.pids)
        self.links = [
            {
                "input_address": inputs.address,
                "input_listener": inputs.socket,
                "output_address": outputs.address,
                "output_listener": outputs.socket,
                "stats_update_address": launched.addresses.frontend_stats_publish_address,
            }
            for inputs, outputs in zip(listeners.inputs, listeners.outputs, strict=True)
        ]
        """For each process, the `client_addresses` of its AsyncLLM."""
        self._watcher = None
        if self._manager:  # All the cores may be on other nodes.
            watch = _LAUNCH.find("monitor_engine_liveness", self._manager)
            self._watcher = threading.Thread(target=watch, daemon=True)
            self._watcher.start()

    @property
    def dead(self) -> bool:
        return bool(self._watcher and not self._watcher.is_alive())

    def close(self) -> None:
        try:
            for part in filter(None, (self._manager, self._coordinator)):
                part.shutdown(timeout=2)
        finally:
            self._children.kill()
            self._listeners.cleanup()
