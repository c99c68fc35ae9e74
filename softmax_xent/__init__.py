"""Fused softmax cross-entropy for PyTorch."""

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
