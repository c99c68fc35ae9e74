"""Fused softmax cross-entropy for PyTorch."""

import importlib as _importlib
import typing as _typing

from softmax_xent import _require_extension  # noqa: F401

# isort: split
from softmax_xent import compat
from softmax_xent._cross_entropy.functional import check_labels, cross_entropy, loss_and_grad
from softmax_xent._cross_entropy.linear_functional import linear_cross_entropy
from softmax_xent._cross_entropy.linear_module import LinearCrossEntropyLoss
from softmax_xent._cross_entropy.module import CrossEntropyLoss
from softmax_xent._distillation.functional import distillation_loss, linear_distillation_loss
from softmax_xent._distillation.module import DistillationLoss
from softmax_xent._log_probs.functional import linear_log_probs, log_probs
from softmax_xent._log_probs.top_functional import linear_top_log_probs, top_log_probs
from softmax_xent._migrations import attributes as _attributes  # noqa: F401
from softmax_xent._migrations import modules as _modules  # noqa: F401
from softmax_xent._migrations import operators as _operators  # noqa: F401
from softmax_xent._parallel import registration as _registration  # noqa: F401
from softmax_xent._pointwise.functional import (
    binary_cross_entropy_with_logits,
    hinge_loss,
    sigmoid_focal_loss,
)
from softmax_xent._pointwise.module import BCEWithLogitsLoss, HingeLoss
from softmax_xent._softmax.functional import log_softmax, logsumexp, softmax
from softmax_xent._stats import RowStats
from softmax_xent._user_loss.functional import pointwise_loss

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "DistillationLoss",
    "HingeLoss",
    "LinearCrossEntropyLoss",
    "RowStats",
    "binary_cross_entropy_with_logits",
    "check_labels",
    "compat",
    "cross_entropy",
    "distillation_loss",
    "explain",
    "fuse",
    "hinge_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_top_log_probs",
    "log_probs",
    "log_softmax",
    "logsumexp",
    "loss_and_grad",
    "pointwise_loss",
    "sigmoid_focal_loss",
    "softmax",
    "top_log_probs",
    "unfuse",
]
__version__ = "0.5.0"

# With this, pickles name the public path, so the private modules are free to move. RowStats keeps
# its module, because `torch.load` allows a class only by the name that older files store.
for _name in set(__all__) & globals().keys() - {"RowStats", "compat"}:
    globals()[_name].__module__ = __name__

if _typing.TYPE_CHECKING:
    from softmax_xent import distributed as distributed
    from softmax_xent import hf as hf
    from softmax_xent import trl as trl
    from softmax_xent._deferred.fusion import explain, fuse, unfuse
else:

    def __getattr__(name: str) -> object:
        # These are imported on first use, since they load torch's compiler, which is slow.
        if name in ("distributed", "hf", "trl"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name in ("explain", "fuse", "unfuse"):
            return getattr(_importlib.import_module(f"{__name__}._deferred.fusion"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
