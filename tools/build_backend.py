"""setuptools' build backend, which uses the torch that is installed, and asks for a missing nvcc.

pip and uv build in an isolated environment, where requiring torch would download gigabytes. One
build serves every torch from 2.10 on, so any installed one will do.
"""

import os
import site
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cuda_toolkit
from setuptools.build_meta import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

_PRINT_PATH_IF_TORCH_WILL_DO = """
import sys
from importlib.metadata import version

if tuple(map(int, version("torch").split(".")[:2])) >= (2, 10):
    print(*sys.path[1:], sep="\\n")
"""


def _pythons() -> list[Path]:
    """uv does not tell a build which environment it is for, so this lists where uv itself looks."""
    folders = [Path(".venv", "bin"), *map(Path, os.get_exec_path()), Path(sys.base_prefix, "bin")]
    name = f"python{sysconfig.get_python_version()}"
    return [Path(sys.executable), *filter(Path.exists, (folder / name for folder in folders))]


def _reveal_installed_torch() -> bool:
    if find_spec("torch") is not None:
        return True
    for python in _pythons():
        # -E drops the PYTHONPATH and PYTHONNOUSERSITE through which pip hides the environment.
        command = [str(python), "-E", "-c", _PRINT_PATH_IF_TORCH_WILL_DO]
        if folders := subprocess.run(command, capture_output=True, text=True).stdout.splitlines():
            for folder in folders:
                site.addsitedir(folder)
            return True
    return False


_MISSING = [] if _reveal_installed_torch() else ["torch>=2.10"]


def get_requires_for_build_sdist(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _MISSING


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _MISSING + cuda_toolkit.requirements()


get_requires_for_build_editable = get_requires_for_build_wheel
