"""Write the versions that vLLM's own image holds, as a requirements file.

    vllm_lock.py OUT REQUIREMENT

They are read from the lock in the source distribution of the release that REQUIREMENT selects.
"""

import hashlib
import io
import re
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from urllib.request import urlopen

from install import UV, use_pips_settings

LOCK = "requirements/release/cuda.txt"
UNPINNED = re.compile(
    # The image has torch's build for CUDA 13.2. The default build chooses other CUDA libraries.
    r"cuda-toolkit|nvidia-.*"
    # Some package mirrors lack the locked releases of these.
    r"|certifi|nccl-extensions|runai-model-streamer-azure"
)
WHERE = "platform_machine == 'x86_64'"
"""vLLM's other images have no lock."""
NEW_PYTHON = " and python_version >= '3.13'"
"""On an older one, mistral-common refuses the locked numpy."""


def pins(lock: str) -> list[str]:
    found = re.findall(r"^([\w.-]+)==([^\s+]+)", lock, re.MULTILINE)
    return [
        f"{name}=={version} ; {WHERE}" + (NEW_PYTHON if name == "numpy" else "")
        for name, version in found
        if not UNPINNED.fullmatch(name)
    ]


def main(out: str, requirement: str) -> None:
    use_pips_settings()
    resolve = [str(UV), "pip", "compile", "-", "--quiet", "--no-deps", "--format=pylock.toml"]
    resolved = subprocess.check_output(resolve, input=requirement, text=True)
    (vllm,) = tomllib.loads(resolved)["packages"]
    with urlopen(vllm["sdist"]["url"], timeout=300) as reply:
        sdist = reply.read()
    if hashlib.sha256(sdist).hexdigest() != vllm["sdist"]["hashes"]["sha256"]:
        sys.exit("vLLM's source distribution arrived damaged. Try again.")
    with tarfile.open(fileobj=io.BytesIO(sdist)) as archive:
        lock = archive.extractfile(f"vllm-{vllm['version']}/{LOCK}").read().decode()
    Path(out).write_text("\n".join([f"vllm=={vllm['version']}", *pins(lock), ""]))


if __name__ == "__main__":
    main(*sys.argv[1:])
