"""setuptools' build backend, which uses the torch that is installed, and asks for a missing nvcc.

pip builds in an isolated environment, where requiring torch would download gigabytes. One build
serves every torch from 2.10 on, so any installed one will do.
"""

import site
import subprocess
import sys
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


def _reveal_installed_torch() -> bool:
    if find_spec("torch") is not None:
        return True
    # -E drops the PYTHONPATH and PYTHONNOUSERSITE through which pip hides the environment.
    probe = "import sys; print(*sys.path[1:], sep='\\n')"
    found = subprocess.run([sys.executable, "-E", "-c", probe], capture_output=True, text=True)
    folders = found.stdout.splitlines()
    if not any(Path(folder, "torch", "__init__.py").exists() for folder in folders):
        return False
    for folder in folders:
        site.addsitedir(folder)
    return True


_MISSING = [] if _reveal_installed_torch() else ["torch>=2.10"]


def get_requires_for_build_sdist(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _MISSING


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _MISSING + cuda_toolkit.requirements()


get_requires_for_build_editable = get_requires_for_build_wheel
