"""Builds a manylinux_2_28 wheel into dist/, for this Python and for every GPU from the T4 on.

The compiler and an old C library's sysroot come from conda-forge, and nvcc from pip.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cuda_toolkit
from build_in_place import fetch_toolkit, run_with_short_lines

# Code runs on later GPUs of its major version. 9.0 also brings our GEMM, for sm_90a.
ARCHITECTURES = "7.5;8.0;9.0;10.0;12.0+PTX"
PLATFORM = "manylinux_2_28_x86_64"
CONDA_PACKAGES = "gxx_impl_linux-64=13", "sysroot_linux-64=2.28"
COMPILER_PREFIX = "x86_64-conda-linux-gnu"
BUILD_FOLDER = Path("build/manylinux")


def fetch_compiler(conda: str) -> Path:
    """Returns the folder of its programs."""
    folder = Path(sys.prefix, "manylinux")
    if not (folder / "bin" / f"{COMPILER_PREFIX}-g++").exists():
        if shutil.which(conda) is None:
            sys.exit(f"{conda} is not on PATH. Install it, or name conda or mamba with --conda.")
        channel = "--override-channels", "--channel", "conda-forge"
        create = conda, "create", "--quiet", "--yes", "--prefix", str(folder)
        subprocess.run([*create, *channel, *CONDA_PACKAGES], check=True)
    return folder / "bin"


def remove_library_path(wheel: Path) -> None:
    """conda's linker adds the folder of its own libraries, which only this machine has."""
    with tempfile.TemporaryDirectory() as folder:
        tool = sys.executable, "-m", "wheel"
        subprocess.run([*tool, "unpack", "--dest", folder, wheel], check=True)
        (contents,) = Path(folder).iterdir()
        subprocess.run(["patchelf", "--remove-rpath", *contents.rglob("*.so")], check=True)
        subprocess.run([*tool, "pack", "--dest-dir", wheel.parent, contents], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conda", default="micromamba", help="the program that fetches from it")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="as TORCH_CUDA_ARCH_LIST")
    settings = parser.parse_args()
    compiler = fetch_compiler(settings.conda) / COMPILER_PREFIX
    variables = {
        "CC": f"{compiler}-gcc",
        "CXX": f"{compiler}-g++",
        "LDFLAGS": "-static-libstdc++",  # an old system's lacks this compiler's symbols
        "CUDA_HOME": str(fetch_toolkit([cuda_toolkit.PIP_REQUIREMENT])),
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_CUDA_ARCH_LIST": settings.architectures,
        "SOFTMAX_XENT_CPU_ONLY": "0",
    }
    os.environ.update(variables)
    for earlier in BUILD_FOLDER.glob("lib.*"):  # which may hold modules that are gone
        shutil.rmtree(earlier)
    with tempfile.TemporaryDirectory() as folder:
        setup = sys.executable, "-Wignore:setup.py install is deprecated", "setup.py", "--quiet"
        build = "build", "--build-base", str(BUILD_FOLDER)
        if status := run_with_short_lines([*setup, *build, "bdist_wheel", "--dist-dir", folder]):
            sys.exit(status)
        (wheel,) = Path(folder).glob("*.whl")
        remove_library_path(wheel)
        repair = sys.executable, "-m", "auditwheel", "repair", "--plat", PLATFORM, "--only-plat"
        without_torch = "--exclude", "libtorch*", "--exclude", "libc10*"
        subprocess.run([*repair, *without_torch, "--wheel-dir", "dist", wheel], check=True)


if __name__ == "__main__":
    main()
