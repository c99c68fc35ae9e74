"""Builds the extension within the checkout, for what this machine can run, with a short line for
each file. It runs in the environment of prepare_env.py, where it puts any toolkit that it needs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cuda_toolkit
import torch

# ninja's progress, and the compiler's whole command.
COMPILED = re.compile(r"(\[\d+/\d+\]) .* -c \S*?(csrc/\S+) ")


def fetch_toolkit(requirements: list[str]) -> Path:
    """Keeps it apart from torch's own CUDA packages, which share its folder's name."""
    folder = Path(sys.prefix, "toolkit")
    if not (folder / cuda_toolkit.PIP_NVCC).exists():
        print(f"softmax_xent: fetching nvcc with pip, as {requirements[0]}", flush=True)
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
        apart = "--upgrade", "--no-warn-conflicts", "--target", folder
        subprocess.run([*pip, *apart, *requirements], check=True)
    return (folder / cuda_toolkit.PIP_NVCC).parents[1]


def run_with_short_lines(command: list[str]) -> int:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as build:
        for line in build.stdout or ():
            if compiled := COMPILED.match(line):
                print(*compiled.groups(), flush=True)
            elif not line.startswith("ninja: no work"):
                print(line, end="", flush=True)
    return build.returncode


def main() -> int:
    os.environ.setdefault("SOFTMAX_XENT_CPU_ONLY", "0" if torch.cuda.is_available() else "1")
    if requirements := cuda_toolkit.requirements():
        os.environ["CUDA_HOME"] = str(fetch_toolkit(requirements))
    return run_with_short_lines([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"])


if __name__ == "__main__":
    sys.exit(main())
