"""A module pickled by a release up to 0.4.0 lacks this attribute, and finds it on its class."""

from softmax_xent._cross_entropy.linear_module import LinearCrossEntropyLoss

LinearCrossEntropyLoss.fp8_backward = False
