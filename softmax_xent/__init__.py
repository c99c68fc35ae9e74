"""Fused softmax cross-entropy for PyTorch."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from softmax_xent._functional import check_labels, cross_entropy, loss_and_grad
from softmax_xent._linear.functional import linear_cross_entropy
from softmax_xent._modules import CrossEntropyLoss, LinearCrossEntropyLoss

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "check_labels",
    "cross_entropy",
    "linear_cross_entropy",
    "loss_and_grad",
]
__version__ = "0.2.0"


def __getattr__(name: str) -> _ModuleType:
    # These load torch's compiler, which takes a second.
    if name in ("distributed", "hf"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
