"""Fused softmax cross-entropy for PyTorch."""

from softmax_xent._functional import check_labels, cross_entropy, loss_and_grad
from softmax_xent._modules import CrossEntropyLoss

__all__ = ["CrossEntropyLoss", "check_labels", "cross_entropy", "loss_and_grad"]
__version__ = "0.1.0"
