"""Objects pickled by releases up to 0.4.0 lack these attributes, and find them on their class."""

from softmax_xent._cross_entropy.linear_module import LinearCrossEntropyLoss
from softmax_xent._transformers.loss import _Loss

LinearCrossEntropyLoss.fp8_backward = _Loss.fp8_backward = False
