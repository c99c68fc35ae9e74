"""Gives the families' Ops their paths for DTensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from softmax_xent._cross_entropy.linear_op import linear_op
from softmax_xent._cross_entropy.loss_and_grad import loss_and_grad_op
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._distillation.linear_op import linear_distillation_op
from softmax_xent._distillation.op import distillation_op
from softmax_xent._log_probs.linear_op import linear_log_probs_op
from softmax_xent._log_probs.linear_rest import linear_rest_op
from softmax_xent._log_probs.linear_support import linear_support_op
from softmax_xent._log_probs.op import log_probs_op
from softmax_xent._log_probs.subset_op import subset_log_probs_op
from softmax_xent._log_probs.top_op import linear_top_log_probs_op, top_log_probs_op
from softmax_xent._runtime.op import Op, Tensors


def _register(op: Op[Any], name: str) -> None:
    def run(options: Any, tensors: Tensors) -> Sequence[Tensor]:
        from softmax_xent._parallel import dtensor, dtensor_post_training  # slow to import

        module = dtensor if hasattr(dtensor, name) else dtensor_post_training
        results: Sequence[Tensor] = getattr(module, name)(options, tensors)
        return results

    op.on_dtensors = run


_register(cross_entropy_op, "cross_entropy")
_register(loss_and_grad_op, "loss_and_grad")
_register(linear_op, "linear_cross_entropy")
_register(log_probs_op, "log_probs")
_register(subset_log_probs_op, "log_probs")
_register(linear_log_probs_op, "linear_log_probs")
_register(linear_rest_op, "linear_log_probs")
_register(linear_support_op, "linear_log_probs")
_register(top_log_probs_op, "top_log_probs")
_register(linear_top_log_probs_op, "linear_top_log_probs")
_register(distillation_op, "distillation_loss")
_register(linear_distillation_op, "linear_distillation_loss")
