"""How the build chooses a toolkit and the architectures, on machines that are described to it."""

import shutil
import subprocess
import sys
from pathlib import Path

import cuda_toolkit
import pytest
from cuda_toolkit import BuildError, Machine, Toolkit

ROOT = Path(__file__).parents[2]

CUDA_12_6 = Toolkit("nvcc", Path(), (12, 6), [(7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0)])
CUDA_12_8 = CUDA_12_6._replace(architectures=[*CUDA_12_6.architectures, (10, 0), (12, 0)])
CUDA_13_0 = Toolkit("nvcc", Path(), (13, 0), CUDA_12_8.architectures[1:])

# The calls of libcuda.so.1 that the build makes, for one GPU.
DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int key, int device) { *value = key == 75 ? 8 : 6; return 0; }
"""


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in "SOFTMAX_XENT_CPU_ONLY", "TORCH_CUDA_ARCH_LIST", "CUDA_PATH":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def without_nvcc(monkeypatch):
    """Returns a function that describes the machine."""
    monkeypatch.setattr(cuda_toolkit, "installed_nvcc", lambda: None)
    monkeypatch.setattr(cuda_toolkit, "pips_nvcc", lambda: None)
    return lambda *fields: monkeypatch.setattr(Machine, "find", lambda: Machine(*fields))


@pytest.mark.parametrize(
    ("toolkit", "gpus", "codes"),
    [
        (CUDA_13_0, [(9, 0)], "sm_90 compute_90"),
        (CUDA_13_0, [(7, 5), (12, 0)], "sm_75 sm_120 compute_120"),
        (CUDA_12_6, [(12, 0)], "compute_90"),
        (CUDA_12_6, [(8, 6), (12, 0)], "sm_86 compute_90"),
        (CUDA_12_8, [(10, 3)], "sm_100 compute_100"),
        (CUDA_13_0, [(6, 1), (8, 9)], "sm_89 compute_89"),
    ],
)
def test_the_architectures_are_nvccs(toolkit, gpus, codes):
    flags = toolkit.flags_for(Machine((13, 0), gpus))
    assert [flag.partition(",code=")[2] for flag in flags] == codes.split()


def test_what_the_toolkit_cannot_compile_for_is_named():
    with pytest.raises(BuildError, match=r"capability 7.0, but CUDA 13.0 .* 7.5 .* CUDA 12"):
        CUDA_13_0.flags_for(Machine((13, 0), [(7, 0)]))
    with pytest.raises(BuildError, match=r"TORCH_CUDA_ARCH_LIST holds 12.0, but CUDA 12.6"):
        CUDA_12_6.check_flags(["-gencode=arch=compute_120,code=sm_120"])
    CUDA_12_6.check_flags(["-gencode=arch=compute_90a,code=sm_90a"])


@pytest.mark.parametrize(
    ("gpus", "variables", "asks"),
    [
        ([(8, 0)], {}, True),
        ([], {"TORCH_CUDA_ARCH_LIST": "9.0"}, True),
        ([], {"TORCH_CUDA_ARCH_LIST": "native"}, False),
        ([], {}, False),
        ([(8, 0)], {"SOFTMAX_XENT_CPU_ONLY": "1"}, False),
    ],
)
def test_when_pip_is_asked_for_nvcc(gpus, variables, asks, without_nvcc, monkeypatch):
    without_nvcc((13, 0), gpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cuda_toolkit.requirements() == ["cuda-toolkit[nvcc,cccl]==13.0.*"] * asks
    if asks:
        with pytest.raises(BuildError, match=r"no nvcc was found. Run pip install"):
            cuda_toolkit.choose(Machine.find())
    else:
        assert cuda_toolkit.choose(Machine.find()) is None


def test_a_driver_too_old_for_pips_nvcc(without_nvcc):
    without_nvcc((12, 8), [(8, 0)])
    with pytest.raises(BuildError, match=r"CUDA 13.0, but .* only CUDA 12.8. Update the driver"):
        cuda_toolkit.requirements()


def test_a_driver_needs_only_the_major_version_and_only_with_a_gpu():
    Machine((12, 2), [(8, 0)]).check_driver((12, 8), "nvcc")
    Machine((12, 2), []).check_driver((13, 0), "nvcc")


def test_an_old_toolkit_is_refused(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.2, V12.2.140'\n")
    nvcc.chmod(0o755)
    with pytest.raises(BuildError, match=r"is CUDA 12.2, but the kernels need 12.4 or newer"):
        Toolkit.of(str(nvcc))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_setup_stops_at_a_driver_older_than_the_toolkit(tmp_path, monkeypatch):
    library = tmp_path / "libcuda.so.1"
    compiler = "gcc", "-shared", "-fPIC", "-DVERSION=11080", "-xc", "-", "-o", library
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    probe = "import cuda_toolkit; print(*cuda_toolkit.Machine.find())"
    found = subprocess.check_output([sys.executable, "-c", probe], cwd=ROOT / "tools", text=True)
    assert found == "(11, 8) [(8, 6)]\n"
    command = sys.executable, "setup.py", "build_ext", "--build-temp", tmp_path
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    version = cuda_toolkit.text(Toolkit.of("nvcc").version)
    assert result.returncode == 1
    assert f"is CUDA {version}, but the GPU's driver supports only CUDA 11.8" in result.stderr
