"""Each way to install, into a fresh environment outside the checkout. `make install-test` runs
them; they download torch, and compile the kernels once each."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cuda_toolkit
import pytest
import torch

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
# Set it to run the tests of one wheel under other releases, such as "2.10.0 2.14.1".
OTHER_TORCHES = os.environ.get("SOFTMAX_XENT_TORCHES", "").split()
CUDA_TOOLS = "nvcc", "ptxas", "cicc", "cudafe++", "fatbinary", "nvlink"
ASKS_THE_DRIVER = """
from softmax_xent import _C
try:
    _C.runs_gemm(0)
except RuntimeError as error:
    print(error)
"""


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


class Fresh:
    def __init__(self, folder, torch_version=None, name="env"):
        self.folder, self.python = folder, folder / name / "bin" / "python"
        run(sys.executable, "-m", "venv", name, cwd=folder)
        self.pip("install", f"torch=={torch_version or torch.__version__.partition('+')[0]}")

    def pip(self, *arguments, env=None):
        run(self.python, "-m", "pip", *arguments, cwd=self.folder, env=env)

    def assert_it_works(self, with_cuda):
        hidden = {} if with_cuda else {"CUDA_VISIBLE_DEVICES": ""}
        report = run(self.python, "-m", "softmax_xent", cwd=self.folder, env=os.environ | hidden)
        assert "agree with the reference" in report
        assert ("GPU kernels: CUDA" if with_cuda else "GPU kernels: not built") in report
        if os.environ.get("TORCH_CUDA_ARCH_LIST") == "9.0":
            assert f"GEMM for sm_90a: {'built' if with_cuda else 'not built'}" in report
        if "sm_90a: built" in report and cuda_toolkit.Machine.find().driver == (0, 0):
            error = run(self.python, "-c", ASKS_THE_DRIVER, cwd=self.folder)
            assert re.search(r"built with CUDA \d+\.\d, and no driver was found. Update", error)


def builds_cuda():
    fetches = bool(cuda_toolkit.requirements())
    return fetches or (bool(cuda_toolkit.installed_nvcc()) and not cuda_toolkit.is_cpu_only())


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(
        sys.executable,
        "-m",
        "build",
        "--sdist",
        "--no-isolation",
        "--outdir",
        folder,
        ROOT,
        cwd=folder,
    )
    (path,) = folder.glob("*.tar.gz")
    return path


@pytest.fixture(scope="module")
def without_nvcc(tmp_path_factory):
    """The environment variables of a machine that has no toolkit."""
    tools = tmp_path_factory.mktemp("bin")
    for folder in filter(Path.is_dir, map(Path, os.get_exec_path())):
        for tool in folder.iterdir():
            if tool.name not in CUDA_TOOLS and not os.path.lexists(tools / tool.name):
                (tools / tool.name).symlink_to(tool.absolute())
    # Or the build would look for a toolkit in the usual place.
    return os.environ | {"PATH": str(tools), "CUDA_HOME": str(tools)}


@pytest.fixture(scope="module")
def wheel(sdist, without_nvcc, tmp_path_factory):
    """Any GPU kernels in it are compiled by the nvcc that pip fetches."""
    folder = tmp_path_factory.mktemp("wheel")
    command = sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist
    run(*command, cwd=folder, env=without_nvcc)
    (path,) = folder.glob("*.whl")
    return path


def test_from_a_wheel_made_from_the_sdist(wheel, tmp_path):
    fresh = Fresh(tmp_path)
    fresh.pip("install", wheel)
    fresh.assert_it_works(cuda_toolkit.expects_cuda(cuda_toolkit.Machine.find()))


def test_from_git(tmp_path):
    fresh = Fresh(tmp_path)
    fresh.pip("install", "--no-cache-dir", f"git+{ROOT.as_uri()}")
    fresh.assert_it_works(builds_cuda())


def test_from_the_sdist_without_nvcc_or_a_gpu(sdist, without_nvcc, tmp_path):
    nothing = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "TORCH_CUDA_ARCH_LIST"], "")
    fresh = Fresh(tmp_path)
    variables = without_nvcc | nothing | {"SOFTMAX_XENT_CPU_ONLY": "0"}
    fresh.pip("install", "--no-cache-dir", sdist, env=variables)
    fresh.assert_it_works(with_cuda=False)


@pytest.mark.parametrize("is_activated", [True, False])
def test_uv_builds_with_the_installed_torch(is_activated, sdist, tmp_path):
    shutil.unpack_archive(sdist, tmp_path)
    (source,) = tmp_path.iterdir()
    fresh = Fresh(tmp_path) if is_activated else Fresh(source, name=".venv")
    uv = fresh.python.with_name("uv")
    fresh.pip("install", "uv")
    variables = os.environ | {"SOFTMAX_XENT_CPU_ONLY": "1", "VIRTUAL_ENV": ""}
    if is_activated:
        variables["VIRTUAL_ENV"] = str(uv.parents[1])
        variables["PATH"] = f"{uv.parent}:{variables['PATH']}"
    # The build cannot fetch a torch that meets this.
    (tmp_path / "none.txt").write_text("torch<0\n")
    command = uv, "pip", "install", "--no-cache", "--build-constraint", tmp_path / "none.txt", "."
    run(*command, cwd=source, env=variables)
    fresh.folder = tmp_path
    fresh.assert_it_works(with_cuda=False)


@pytest.mark.parametrize("version", OTHER_TORCHES)
def test_one_wheel_under_another_torch(wheel, version, tmp_path):
    fresh = Fresh(tmp_path, version)
    fresh.pip("install", f"{wheel}[test,benchmark]")
    for name in ("tests", "benchmarks", "examples", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    need_the_checkout = (
        "--ignore=tests/package/test_build.py",
        "--ignore=tests/package/test_toolkits.py",
        "--ignore=tests/package/test_docs.py",
    )
    print(run(fresh.python, "-m", "pytest", "-q", *need_the_checkout, cwd=tmp_path)[-200:])
