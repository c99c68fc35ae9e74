"""What happens before anything is compiled."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import softmax_xent
from softmax_xent import _C
from softmax_xent._linear import gemm_hopper

SET_UP_BESIDE_AN_OLD_CUDA = """
import runpy, torch
from setuptools.command.build_ext import build_ext

torch.version.cuda = "11.8"
build_ext.build_extensions = lambda self: print(*self.extensions[0].sources)
runpy.run_path("setup.py")
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_toolkit_need_not_match_torch():
    pytest.importorskip("setuptools")
    result = subprocess.run(
        [sys.executable, "-c", SET_UP_BESIDE_AN_OLD_CUDA, "build_ext"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "SOFTMAX_XENT_CPU_ONLY": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "csrc/cuda/host/run.cu" in result.stdout


def test_a_hopper_gpu_warns_of_a_build_without_the_gemm(monkeypatch):
    monkeypatch.setattr(_C, "runs_gemm", lambda index: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9 - device.index, 0))
    with pytest.warns(
        UserWarning, match="built without its GEMM.*TORCH_CUDA_ARCH_LIST=9.0"
    ) as seen:
        answers = [gemm_hopper.runs_on.__wrapped__(torch.device("cuda", index)) for index in (0, 1)]
    assert (answers, len(seen)) == ([False, False], 1)


def test_an_unbuilt_clone_says_what_is_missing(tmp_path):
    source = Path(softmax_xent.__file__).parent
    shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.so"))
    # Without site-packages, where an editable install would supply its own extension.
    command = [sys.executable, "-S", "-m", "softmax_xent"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"{tmp_path / source.name} has no extension built for Python" in result.stderr
    assert "run Python from another directory" in result.stderr
