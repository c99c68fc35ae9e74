"""Other frameworks' operators, so that their code ports unchanged."""

from softmax_xent.compat._mxnet import softmax_output
from softmax_xent.compat._paddle import softmax_with_cross_entropy

__all__ = ["softmax_output", "softmax_with_cross_entropy"]
