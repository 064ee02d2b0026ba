"""Make this Python's official vLLM run its GPU model runner on a CPU, for tests and benchmarks.

    patch.py FOLDER

FOLDER has a CPU build of vLLM, which lends its compiled kernels. Triton's are interpreted.
"""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

SITE = Path(sysconfig.get_path("platlib"))
VLLM = SITE / "vllm"
VARIABLES = {
    "TRITON_INTERPRET": "1",
    "TORCH_COMPILE_DISABLE": "1",
    # By default vLLM takes nine tenths of the memory and all cores but one, or refuses to start.
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # With this variable set to any value, several ranks may use one NUMA node.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
}
_ONE_BLOCK = "triton.next_power_of_2(max({}, 32))"


def rewrite(path: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.MULTILINE)
    if not count:
        sys.exit(f"{path} has nothing like {pattern!r} any more. Update {__file__}.")
    path.unlink()  # It may be a hard link into uv's cache, which must stay as it is.
    path.write_text(text)


def borrow_kernels(cpu_build: Path) -> None:
    for library in VLLM.rglob("*.so"):
        library.unlink()
    for library in cpu_build.glob("vllm/*.so"):
        shutil.move(library, VLLM)
    # vLLM picks its platform by its own version.
    rewrite(next(SITE.glob("vllm-*/METADATA")), r"^Version: .*", r"\g<0>+cpu")
    # Its Triton kernel for top-k and top-p asks a GPU for its size, and the CPU build has no other.
    rewrite(
        VLLM / "v1/sample/ops/topk_topp_sampler.py",
        r"\bapply_top_k_top_p_cpu\(l",
        "apply_top_k_top_p_pytorch(l",
    )
    # The borrowed gated delta rule takes no slots in which to save states for the prefix cache.
    rewrite(VLLM / "_cpu_ops.py", r"^( +eps,\n) +checkpoint_offsets,\n +checkpoint_slots,\n", r"\1")


def interpret_triton() -> None:
    for name in ("interpreter.py", "shortcuts.py"):
        shutil.copy(Path(__file__).with_name(name), VLLM / "triton_utils")
    line = "import vllm.triton_utils.interpreter\n"
    rewrite(VLLM / "triton_utils/importing.py", r"^logger = ", line + r"\g<0>")
    # With nothing to compile, the warm-up would only run each kernel slowly on the largest batch.
    rewrite(VLLM / "config/kernel.py", r"(enable_jit_warmup: bool =) True", r"\1 False")
    defaults = "; ".join(f"os.environ.setdefault{pair}" for pair in VARIABLES.items())
    (SITE / "vllm_on_cpu.pth").write_text(f"import os; {defaults}\n")


def widen_blocks() -> None:
    """The interpreter's time goes by the number of blocks, so each row of logits becomes one."""
    runner = VLLM / "v1/worker/gpu"
    for name in ("gumbel", "logit_bias", "logprob", "min_p", "output"):
        one_block = _ONE_BLOCK.format("logits.shape[1]")
        rewrite(runner / f"sample/{name}.py", r"(BLOCK_SIZE ?= ?)(1024|8192)\b", rf"\1{one_block}")
    for name in ("sample/penalties", "structured_outputs"):
        one_block = _ONE_BLOCK.format('args["vocab_size"]')
        rewrite(runner / f"{name}.py", r"(lambda args: )8192\b", rf"\1{one_block}")


def wait_without_spinning() -> None:
    """A core and its worker would each take a CPU for a second after every message."""
    queue = VLLM / "distributed/device_communicators/shm_broadcast.py"
    rewrite(queue, r"(busy_loop_s: float =) 1,", r"\1 0,")


if __name__ == "__main__":
    borrow_kernels(Path(sys.argv[1]))
    interpret_triton()
    widen_blocks()
    wait_without_spinning()
