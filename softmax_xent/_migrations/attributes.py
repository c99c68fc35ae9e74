"""Class-level defaults for the attributes that a module pickled by 0.3.0 or 0.4.0 lacks."""

from softmax_xent._cross_entropy.linear_module import LinearCrossEntropyLoss
from softmax_xent._cross_entropy.module import CrossEntropyLoss
from softmax_xent._distillation.module import DistillationLoss

LinearCrossEntropyLoss.fp8_backward = LinearCrossEntropyLoss.accumulate_main_grad = False
CrossEntropyLoss.num_classes = DistillationLoss.num_classes = None
