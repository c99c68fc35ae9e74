"""What setup.py decides before it compiles anything."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
        cwd=Path(__file__).parents[1],
        env={**os.environ, "SOFTMAX_XENT_CPU_ONLY": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "csrc/cuda/run.cu" in result.stdout
