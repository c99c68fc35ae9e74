"""A module pickled by a release up to 0.4.0 lacks these attributes, and finds them on its class."""

from softmax_xent._cross_entropy.linear_module import LinearCrossEntropyLoss
from softmax_xent._cross_entropy.module import CrossEntropyLoss
from softmax_xent._distillation.module import DistillationLoss

LinearCrossEntropyLoss.fp8_backward = LinearCrossEntropyLoss.accumulate_main_grad = False
CrossEntropyLoss.num_classes = DistillationLoss.num_classes = None
