"""The `nn.Module` form of `distillation_loss`."""

from typing import Any

import torch
from torch import Tensor

from softmax_xent._distillation.functional import distillation_loss


class DistillationLoss(torch.nn.Module):
    """The divergence of a student's softmax from a teacher's.

    Call it as `loss(input, teacher)`, with both models' logits. `distillation_loss` explains every
    option and error. `mask` and `normalizer` change with each batch, so they are keywords of the
    call.
    """

    def __init__(
        self,
        *,
        beta: float = 0.0,
        temperature: float = 1.0,
        reduction: str = "mean",
        dim: int = -1,
        num_classes: int | None = None,
        inplace_backward: bool = False,
        return_stats: bool = False,
    ) -> None:
        super().__init__()
        self.beta = beta
        self.temperature = temperature
        self.reduction = reduction
        self.dim = dim
        self.num_classes = num_classes
        self.inplace_backward = inplace_backward
        self.return_stats = return_stats

    def forward(
        self,
        input: Tensor,
        teacher: Tensor,
        *,
        mask: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        return distillation_loss(
            input,
            teacher,
            beta=self.beta,
            temperature=self.temperature,
            mask=mask,
            reduction=self.reduction,
            normalizer=normalizer,
            dim=self.dim,
            num_classes=self.num_classes,
            inplace_backward=self.inplace_backward,
            return_stats=self.return_stats,
        )

    def extra_repr(self) -> str:
        return f"beta={self.beta}, temperature={self.temperature}, reduction={self.reduction!r}"
