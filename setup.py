"""Compiles the extension: with CUDA whenever there is an nvcc, else for the CPU alone."""

import copy
import hashlib
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from torch.utils import cpp_extension

sys.path.insert(0, str(Path(__file__).resolve().parent / "tools"))
import cuda_toolkit
from cuda_toolkit import Machine, Toolkit

# With no GPU and no list. A100 code runs on every 8.x GPU, and newer GPUs compile the PTX.
DEFAULT_GPUS = [(8, 0), (9, 0)]

# The GEMM uses instructions that only sm_90a has, so it is compiled apart from the other kernels.
GEMM_SOURCES = "cuda/gemm/*.cu"
GEMM_ARCHITECTURE = "-gencode=arch=compute_90a,code=sm_90a"

# What NVRTC reads to compile the pointwise kernel for a user's loss.
SHIPPED_HEADERS = (
    "core/**/*.h", "cuda/*.h", "cuda/device/*.cuh", "cuda/nvrtc/*.cuh",
    "cuda/kernels/pointwise.cuh",
)  # fmt: skip


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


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
    return extension


def architecture_flags(toolkit: Toolkit, machine: Machine) -> list[str]:
    if not cuda_toolkit.listed_architectures():
        # Not torch's choice, which follows what torch was built for, and not what nvcc can do.
        return toolkit.flags_for(machine._replace(gpus=machine.gpus or DEFAULT_GPUS))
    flags = cpp_extension._get_cuda_arch_flags()  # which also knows names such as "Hopper"
    toolkit.check_flags(flags)
    return flags


def add_cuda(extension: Any, toolkit: Toolkit) -> None:
    cpp_extension.CUDA_HOME = str(toolkit.home)
    os.environ.setdefault("PYTORCH_NVCC", toolkit.nvcc)  # conda's does not run from its home
    extension.sources += [name for name in files("**/*.cu") if name not in files(GEMM_SOURCES)]
    extension.define_macros.append(("XENT_WITH_CUDA", None))
    # A private runtime, so that the build does not depend on torch's CUDA version.
    extension.library_dirs += [str(toolkit.home / "lib64"), str(toolkit.home / "lib")]
    extension.libraries += ["cudart_static", "dl", "rt", "pthread"]
    extension.extra_link_args.append("-Wl,--exclude-libs,ALL")
    vars(cpp_extension)["_check_cuda_version"] = lambda *_: None  # it demands torch's own
    # Beside a CPU-only torch, ninja is not told which headers a .cu file reads. It does rebuild
    # when a flag changes.
    headers = b"".join(Path(name).read_bytes() for name in files("core/**/*.h", "cuda/**/*.*h"))
    digest = hashlib.sha256(headers).hexdigest()[:16]
    extension.extra_compile_args["nvcc"].append(f"-DXENT_HEADERS={digest}")


class Build(cpp_extension.BuildExtension):
    """Looks for the toolkit only when it builds, so that an sdist needs none."""

    extensions: list[Extension]

    def run(self) -> None:
        # One call of setup.py may build twice, and each build adds to the sources and flags.
        self.extensions = copy.deepcopy(self.extensions)
        machine = Machine.find()
        toolkit = cuda_toolkit.choose(machine)
        self.architectures = architecture_flags(toolkit, machine) if toolkit else []
        if toolkit is None:
            target = "the CPU alone"
        else:
            add_cuda(self.extensions[0], toolkit)
            names = ", ".join(re.findall(r",code=(\w+)", " ".join(self.architectures)))
            target = f"the CPU and {names}, with CUDA {cuda_toolkit.text(toolkit.version)}"
        print(f"softmax_xent: building for {target}", flush=True)
        super().run()
        self.copy_headers()

    def copy_headers(self) -> None:
        """They go beside the extension, so that its structs are always laid out as they say."""
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).with_name("_include")
        shutil.rmtree(folder, ignore_errors=True)
        for name in files(*SHIPPED_HEADERS):
            shipped = folder / Path(name).relative_to("csrc")
            shipped.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(name, shipped)

    def build_extension(self, ext: Any) -> None:
        # torch adds no architectures of its own beside ours.
        flags = ext.extra_compile_args
        if any("code=sm_90" in flag for flag in self.architectures):
            ext.define_macros.append(("XENT_WITH_GEMM", None))
            ext.extra_objects = self.compiler.compile(
                files(GEMM_SOURCES),
                output_dir=f"{self.build_temp}/sm_90a",
                include_dirs=ext.include_dirs,
                extra_postargs=flags | {"nvcc": [*flags["nvcc"], GEMM_ARCHITECTURE]},
            )
        flags["nvcc"] += self.architectures
        super().build_extension(ext)


setup(ext_modules=[make_extension()], cmdclass={"build_ext": Build})
