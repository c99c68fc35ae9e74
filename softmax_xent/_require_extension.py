"""Imported first, since Python blames a missing extension on a circular import."""

import sys
from importlib.util import find_spec
from pathlib import Path

if find_spec("softmax_xent._C") is None:
    raise ImportError(
        f"softmax_xent in {Path(__file__).parent} has no extension built for Python "
        f"{sys.version_info.major}.{sys.version_info.minor}. If that is a clone, it hides any "
        "installed copy: run Python from another directory, or build it with `pip install -e .`"
    )
