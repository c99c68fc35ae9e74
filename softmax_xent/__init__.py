"""Fused softmax cross-entropy for PyTorch."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from softmax_xent import _require_extension, compat  # noqa: F401
from softmax_xent._functional import check_labels, cross_entropy, loss_and_grad
from softmax_xent._linear.functional import linear_cross_entropy
from softmax_xent._modules import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HingeLoss,
    LinearCrossEntropyLoss,
)
from softmax_xent._pointwise.functional import binary_cross_entropy_with_logits, hinge_loss
from softmax_xent._softmax import log_softmax, logsumexp, softmax

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "HingeLoss",
    "LinearCrossEntropyLoss",
    "binary_cross_entropy_with_logits",
    "check_labels",
    "compat",
    "cross_entropy",
    "hinge_loss",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "loss_and_grad",
    "softmax",
]
__version__ = "0.3.0"


def __getattr__(name: str) -> _ModuleType:
    # These load torch's compiler, which takes a second.
    if name in ("distributed", "hf"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
