"""The `nn.Module` forms of the pointwise losses."""

import torch
from torch import Tensor

from softmax_xent._pointwise.functional import binary_cross_entropy_with_logits, hinge_loss
from softmax_xent._runtime.torch_private import Loss


class BCEWithLogitsLoss(torch.nn.BCEWithLogitsLoss):
    """Binary cross-entropy of logits, as a drop-in for `torch.nn.BCEWithLogitsLoss`.

    Call it as `loss(input, target)`, with two tensors of one shape.
    `binary_cross_entropy_with_logits` explains every option and error.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        *,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction, pos_weight)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            ignore_index=self.ignore_index,
        )


class HingeLoss(Loss):
    """The hinge loss max(0, margin − input·target), for targets of −1 and 1.

    Call it as `loss(input, target)`, with two tensors of one shape. `hinge_loss` explains the
    options and errors.
    """

    def __init__(self, reduction: str = "mean", *, margin: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.margin = margin

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return hinge_loss(input, target, self.reduction, margin=self.margin)
