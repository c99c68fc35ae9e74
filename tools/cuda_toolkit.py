"""Finds the CUDA toolkit and the GPUs, and checks that they suit each other.

It does not import torch, which may be missing or built for the CPU alone.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

Version = tuple[int, int]  # of CUDA, or a compute capability

OLDEST_TOOLKIT = 12, 4  # 12.2 and earlier reject core/record.h, and 12.3 is untried
OLDEST_GPU = 7, 0  # earlier ones lack atomics with a memory order

# `nvidia-cuda-nvcc` alone would bring an nvvm that does not match it.
PIP_REQUIREMENT = "cuda-toolkit[nvcc,cccl]==13.0.*"
PIP_VERSION = 13, 0
PIP_NVCC = "nvidia/cu13/bin/nvcc"

_COMPUTE_CAPABILITY = 75, 76  # the driver's attributes for its major and minor number
_WITHOUT_THIS_GPU = (
    "To build for another machine, set CUDA_VISIBLE_DEVICES= and TORCH_CUDA_ARCH_LIST. For the CPU "
    "alone, set SOFTMAX_XENT_CPU_ONLY=1."
)


class BuildError(SystemExit):
    """Ends the build with its message, and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"softmax_xent cannot be built: {message}")


def text(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


class Machine(NamedTuple):
    driver: Version  # the newest CUDA that the driver supports
    gpus: list[Version]  # those that are visible

    @classmethod
    def find(cls) -> "Machine":
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            return cls((0, 0), [])

        def ask(function: str, *arguments: int) -> int:
            answer = ctypes.c_int(0)  # which a call that fails leaves as it is
            getattr(driver, function)(ctypes.byref(answer), *arguments)
            return answer.value

        driver.cuInit(0)
        version, gpus = ask("cuDriverGetVersion"), set()
        for index in range(ask("cuDeviceGetCount")):
            device = ask("cuDeviceGet", index)
            major, minor = (ask("cuDeviceGetAttribute", key, device) for key in _COMPUTE_CAPABILITY)
            gpus.add((major, minor))
        return cls((version // 1000, version % 1000 // 10), sorted(gpus))

    def check_driver(self, toolkit: Version, which: str) -> None:
        """Compiled code needs only the toolkit's major version of the driver."""
        if self.gpus and self.driver[0] < toolkit[0]:
            raise BuildError(
                f"{which} is CUDA {text(toolkit)}, but the GPU's driver supports only CUDA "
                f"{text(self.driver)}. Update the driver, or put the nvcc of a toolkit that it "
                f"supports on PATH ({text(OLDEST_TOOLKIT)} or newer; conda-forge has them as "
                f"cuda-nvcc). {_WITHOUT_THIS_GPU}"
            )


class Toolkit(NamedTuple):
    nvcc: str
    home: Path
    version: Version
    architectures: list[Version]  # all that nvcc compiles for, in order

    @classmethod
    def of(cls, nvcc: str) -> "Toolkit":
        def output(*arguments: str) -> str:
            result = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
            return result.stdout + result.stderr

        release = re.search(r"release (\d+)\.(\d+)", output("--version"))
        if release is None:
            raise BuildError(f"{nvcc} does not run: {output('--version')}")
        version = int(release[1]), int(release[2])
        if version < OLDEST_TOOLKIT:
            raise BuildError(
                f"{nvcc} is CUDA {text(version)}, but the kernels need {text(OLDEST_TOOLKIT)} or "
                "newer. Point CUDA_HOME at a newer toolkit, or take this one off PATH and unset "
                "CUDA_HOME, so that pip fetches one. For the CPU alone, set "
                "SOFTMAX_XENT_CPU_ONLY=1."
            )
        # nvcc may be a wrapper script, far from its toolkit.
        top = re.search(r"^#\$ TOP=(.+)$", output("--dryrun", "-E", "-x", "cu", os.devnull), re.M)
        home = Path(top[1]).resolve() if top else Path(nvcc).resolve().parent.parent
        numbers = re.findall(r"compute_(\d+)", output("--list-gpu-arch"))
        known = sorted(divmod(int(number), 10) for number in numbers)
        return cls(nvcc, home, version, [each for each in known if each >= OLDEST_GPU])

    def flags_for(self, machine: Machine) -> list[str]:
        """Returns nvcc's flags for real code for each GPU, or PTX for one that is newer than nvcc.
        The newest architecture gets PTX in any case, for later GPUs."""
        real: set[Version] = set()
        virtual: set[Version] = set()
        for gpu in machine.gpus:
            older = [each for each in self.architectures if each <= gpu]
            if older:  # a display's old GPU may stand beside the ones that train
                (real if older[-1][0] == gpu[0] else virtual).add(older[-1])
        if not real | virtual:
            raise BuildError(
                f"the GPU has compute capability {text(machine.gpus[-1])}, but CUDA "
                f"{text(self.version)} compiles the kernels only for "
                f"{text(self.architectures[0])} and newer. For {text(OLDEST_GPU)}, put the nvcc of "
                f"a CUDA 12 toolkit on PATH. {_WITHOUT_THIS_GPU}"
            )
        virtual.add(max(real | virtual))
        return [
            f"-gencode=arch=compute_{major}{minor},code={kind}_{major}{minor}"
            for kind, versions in (("sm", real), ("compute", virtual))
            for major, minor in sorted(versions)
        ]

    def check_flags(self, flags: list[str]) -> None:
        for number in re.findall(r"arch=compute_(\d+)", " ".join(flags)):
            if (wanted := divmod(int(number), 10)) not in self.architectures:
                raise BuildError(
                    f"TORCH_CUDA_ARCH_LIST holds {text(wanted)}, but CUDA {text(self.version)} "
                    f"compiles the kernels only for {', '.join(map(text, self.architectures))}. "
                    "Take it off the list, or point CUDA_HOME at another toolkit."
                )


def is_cpu_only() -> bool:
    return os.environ.get("SOFTMAX_XENT_CPU_ONLY") == "1"


def listed_architectures() -> str:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    return "" if listed == "native" else listed


def expects_cuda(machine: Machine) -> bool:
    """Whether a build without the GPU kernels would disappoint."""
    return not is_cpu_only() and bool(machine.gpus or listed_architectures())


def installed_nvcc() -> str | None:
    """Looks where torch does, but not among Python's packages."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    in_home = shutil.which("nvcc", path=f"{home}/bin" if home else "")
    usual = "" if home else "/usr/local/cuda/bin"
    return in_home or shutil.which("nvcc") or shutil.which("nvcc", path=usual)


def pips_nvcc() -> str | None:
    folders = (str(Path(folder, PIP_NVCC).parent) for folder in sys.path)
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def requirements() -> list[str]:
    """Returns what pip must install before the build."""
    machine = Machine.find()
    if not expects_cuda(machine) or installed_nvcc():
        return []
    machine.check_driver(PIP_VERSION, "no nvcc was found, and the one that pip can fetch")
    return [PIP_REQUIREMENT]


def choose(machine: Machine) -> Toolkit | None:
    """Returns None for a build for the CPU alone."""
    if is_cpu_only():
        return None
    nvcc = installed_nvcc() or (pips_nvcc() if expects_cuda(machine) else None)
    if nvcc is None and requirements():
        raise BuildError(
            f'no nvcc was found. Run pip install "{PIP_REQUIREMENT}", or let pip fetch that by '
            "dropping --no-build-isolation. For the CPU alone, set SOFTMAX_XENT_CPU_ONLY=1."
        )
    if nvcc is None:
        return None
    toolkit = Toolkit.of(nvcc)
    machine.check_driver(toolkit.version, nvcc)
    return toolkit
