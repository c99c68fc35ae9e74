"""Each way to install, into a fresh environment outside the checkout. `make install-test` runs
them; they download torch, and compile the kernels once each."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
# Set it to run the tests of one wheel under other releases, such as "2.10.0 2.14.1".
OTHER_TORCHES = os.environ.get("SOFTMAX_XENT_TORCHES", "").split()


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


class Fresh:
    def __init__(self, folder, torch_version=None):
        self.folder, self.python = folder, folder / "env" / "bin" / "python"
        run(sys.executable, "-m", "venv", "env", cwd=folder)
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


def builds_cuda():
    return bool(shutil.which("nvcc")) and os.environ.get("SOFTMAX_XENT_CPU_ONLY") != "1"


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
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def test_from_a_wheel_made_from_the_sdist(wheel, tmp_path):
    fresh = Fresh(tmp_path)
    fresh.pip("install", wheel)
    fresh.assert_it_works(builds_cuda())


def test_from_git(tmp_path):
    fresh = Fresh(tmp_path)
    fresh.pip("install", "--no-cache-dir", f"git+{ROOT.as_uri()}")
    fresh.assert_it_works(builds_cuda())


def test_from_the_sdist_without_nvcc(sdist, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for folder in filter(Path.is_dir, map(Path, os.get_exec_path())):
        for tool in folder.iterdir():
            if tool.name != "nvcc" and not os.path.lexists(tools / tool.name):
                (tools / tool.name).symlink_to(tool.absolute())
    env = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    env.pop("SOFTMAX_XENT_CPU_ONLY", None)
    fresh = Fresh(tmp_path)
    # Or torch would look for a toolkit in the usual places.
    fresh.pip(
        "install", "--no-cache-dir", sdist, env=env | {"PATH": str(tools), "CUDA_HOME": str(tools)}
    )
    fresh.assert_it_works(with_cuda=False)


@pytest.mark.parametrize("version", OTHER_TORCHES)
def test_one_wheel_under_another_torch(wheel, version, tmp_path):
    fresh = Fresh(tmp_path, version)
    fresh.pip("install", f"{wheel}[test,benchmark]")
    for name in ("tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    need_the_checkout = (
        "--ignore=tests/package/test_build.py",
        "--ignore=tests/package/test_docs.py",
    )
    print(run(fresh.python, "-m", "pytest", "-q", *need_the_checkout, cwd=tmp_path)[-200:])
