"""Install packages into a virtual environment, for the Makefile.

    install.py VENV [--cpu-torch] ARGUMENTS_OF_UV_PIP_INSTALL

It runs before anything is installed, and on Pythons that it refuses, so it keeps to old syntax.
"""

import ast
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = ROOT / ".venv/bin/uv"
PIP = [str(UV.with_name("python")), "-m", "pip"]
OLDEST, NEWEST = (3, 11), (3, 14)
TORCH_PLATFORMS = {
    ("Linux", "x86_64"): [2, 28],
    ("Linux", "aarch64"): [2, 28],
    ("Darwin", "arm64"): [14],
}
UV_NAMES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}


def unsupported(system: str, machine: str, version: str, python: "tuple[int, ...]") -> "str | None":
    """Why nothing can be installed here, and what to use. `version` is macOS's, or glibc's."""
    if system == "Windows":
        return "completiond does not run on Windows itself. Use WSL 2, or docker/cpu.Dockerfile."
    least = TORCH_PLATFORMS.get((system, machine))
    if not least or [int(part) for part in re.findall(r"\d+", version)] < least:
        return (
            f"torch has no build for this {machine} system: it needs Apple silicon with macOS 14, "
            "or Linux on x86-64 or arm64 with glibc 2.28. Use docker/cpu.Dockerfile."
        )
    if not OLDEST <= python <= NEWEST:
        found, oldest, newest = ("{}.{}".format(*each) for each in (python, OLDEST, NEWEST))
        return (
            f"completiond and its torch need Python {oldest} to {newest}, and this is {found}. "
            f"Use `make run PYTHON=python{newest}`."
        )
    return None


def uv_variables(pip_config: str) -> "dict[str, str]":
    """uv does not read pip's settings, so a mirror in `pip config list` is passed on to it."""
    found = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # This is how pip chooses among indexes.
    for line in sorted(pip_config.splitlines(), key=lambda line: line.startswith(":env:")):
        name, _, value = line.partition(".")[2].partition("=")
        if name in UV_NAMES and (words := ast.literal_eval(value).split()):
            found[UV_NAMES[name]] = ("," if name == "find-links" else " ").join(words)
    return found


def use_pips_settings() -> None:
    listed = subprocess.check_output([*PIP, "config", "list"], text=True)
    for name, value in uv_variables(listed).items():
        os.environ.setdefault(name, value)


def cpu_torch_flags(install: "list[str]") -> "list[str]":
    """On Linux the default torch brings 2 GB of CUDA libraries, so look for its CPU build."""
    (pin,) = re.findall(r"^torch==\S+", (ROOT / "configs/pins/main.txt").read_text(), re.MULTILINE)
    for flags in ([], ["--torch-backend=cpu"]):
        probe = [*install, *flags, "--dry-run", "--no-deps", f"{pin}+cpu"]
        if subprocess.run(probe, capture_output=True).returncode == 0:
            return flags
    print("torch's CPU build cannot be reached, so the default one comes, with 2 GB for CUDA.")
    return []


def main(venv: str, *arguments: str) -> int:
    version = platform.mac_ver()[0] or platform.libc_ver()[1]
    if problem := unsupported(platform.system(), platform.machine(), version, sys.version_info[:2]):
        sys.exit(problem)
    if not UV.exists():
        subprocess.run([sys.executable, "-m", "venv", ROOT / ".venv"], check=True)
        subprocess.run([*PIP, "install", "-c", ROOT / "configs/pins/main.txt", "uv"], check=True)
    if not Path(venv).exists():
        subprocess.run([UV, "venv", "--quiet", "--python", PIP[0], venv], check=True)
    use_pips_settings()
    install = [str(UV), "pip", "install", "--python", venv]
    if "--cpu-torch" in arguments and sys.platform == "linux":
        install += cpu_torch_flags(install)
    return subprocess.call([*install, *(word for word in arguments if word != "--cpu-torch")])


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # The command has printed its own reason.
