"""Makes vLLM fork its processes, each of which would take 10 to 20 s to import it anew.

    python -m tests.support.forked MODULE ARGUMENTS

The tests of a killed core, of the real cache and of the images start vLLM as users do.
"""

import gc
import multiprocessing.context
import os
import runpy
import sys


def fork_vllms_processes():
    from vllm.model_executor.models import registry

    # vLLM insists on "spawn" on a CPU, for the sake of threads that the tests do not use.
    multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("fork")
    registry._run_in_subprocess = lambda inspect_model: inspect_model()


if __name__ == "__main__":
    gc.disable()  # It takes a third of the time of these imports.
    fork_vllms_processes()
    gc.freeze()
    gc.enable()
    os.register_at_fork(after_in_child=gc.enable)  # Our server turns it off while it loads.
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
