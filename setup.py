"""Compiles the extension: with CUDA whenever nvcc is found, GPU or not, else for the CPU alone."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

# A100 code runs on every 8.x GPU. Newer GPUs compile the PTX when it is first loaded.
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"

# The GEMM uses instructions that only sm_90a has, so it is compiled apart from the other kernels.
GEMM_SOURCES = "cuda/gemm/*.cu"
GEMM_MACRO = "XENT_WITH_GEMM", None


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


def find_cuda_toolkit() -> Path | None:
    if os.environ.get("SOFTMAX_XENT_CPU_ONLY") == "1":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (home and shutil.which("nvcc", path=f"{home}/bin")) or shutil.which("nvcc")
    if not nvcc:
        # torch knows the usual places, and looks there if it was itself built for CUDA.
        usual = cpp_extension.CUDA_HOME
        return Path(usual) if usual and Path(usual, "bin/nvcc").exists() else None
    # nvcc may be a wrapper script, far from its toolkit.
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    top = re.search(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)
    return Path(top[1]).resolve() if top else Path(nvcc).resolve().parent.parent


def builds_for_hopper() -> bool:
    if architectures := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return re.search(r"\b9\.0|Hopper", architectures) is not None
    return (9, 0) in map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))


def add_cuda(extension: Extension, toolkit: Path, nvcc_flags: list[str]) -> None:
    cpp_extension.CUDA_HOME = str(toolkit)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    extension.sources += [name for name in files("**/*.cu") if name not in files(GEMM_SOURCES)]
    extension.define_macros.append(("XENT_WITH_CUDA", None))
    if builds_for_hopper():
        extension.define_macros.append(GEMM_MACRO)
    # A private runtime, so that the build does not depend on torch's CUDA version.
    extension.library_dirs += [str(toolkit / "lib64"), str(toolkit / "lib")]
    extension.libraries += ["cudart_static", "dl", "rt", "pthread"]
    extension.extra_link_args.append("-Wl,--exclude-libs,ALL")
    vars(cpp_extension)["_check_cuda_version"] = lambda *_: None  # it demands torch's own
    # Beside a CPU-only torch, ninja is not told which headers a .cu file reads. It does rebuild
    # when a flag changes.
    headers = b"".join(Path(name).read_bytes() for name in files("core/**/*.h", "cuda/**/*.*h"))
    nvcc_flags.append(f"-DXENT_HEADERS={hashlib.sha256(headers).hexdigest()[:16]}")


def make_extension() -> Extension:
    # Without trapping, the compiler may vectorise conversions that select between results.
    cxx_flags = ["-std=c++17", "-O3", "-g0", "-fno-trapping-math", "-fvisibility=hidden"]
    nvcc_flags = ["-std=c++17", "-O3", "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]
    if os.environ.get("SOFTMAX_XENT_WERROR") == "1":
        cxx_flags += ["-Wall", "-Wextra", "-Werror"]
        cxx_flags += [f"-isystem{path}" for path in cpp_extension.include_paths()]
        nvcc_flags += ["--Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
    extension: Extension = cpp_extension.CppExtension(
        "softmax_xent._C",
        sources=files("**/*.cpp"),
        depends=files("**/*.h", "**/*.cuh", GEMM_SOURCES),
        include_dirs=[str(Path("csrc").resolve())],
        extra_compile_args={"cxx": cxx_flags, "nvcc": nvcc_flags},
    )
    extension.libraries = ["torch_cpu"]  # the home of the stable ABI
    if toolkit := find_cuda_toolkit():
        add_cuda(extension, toolkit, nvcc_flags)
    else:
        print("softmax_xent: building for the CPU alone, without nvcc", file=sys.stderr)
    return extension


class BuildWithGemm(cpp_extension.BuildExtension):
    def build_extension(self, ext: Any) -> None:
        if GEMM_MACRO in ext.define_macros:
            flags = ext.extra_compile_args
            # torch adds no architectures of its own beside this flag.
            nvcc_flags = [*flags["nvcc"], "-gencode=arch=compute_90a,code=sm_90a"]
            ext.extra_objects = self.compiler.compile(
                files(GEMM_SOURCES),
                output_dir=f"{self.build_temp}/sm_90a",
                include_dirs=ext.include_dirs,
                extra_postargs=flags | {"nvcc": nvcc_flags},
            )
        super().build_extension(ext)


setup(ext_modules=[make_extension()], cmdclass={"build_ext": BuildWithGemm})
