"""The nn.Module forms."""

import torch
from torch import Tensor

from softmax_xent._functional import cross_entropy


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """A drop-in for `torch.nn.CrossEntropyLoss`. See `cross_entropy` for the other options."""

    # Pickles name the public path, so that this file is free to move.
    __module__ = "softmax_xent"

    # A pickle from before an option existed falls back to these.
    dim: int | None = None
    from_logits: bool = True
    loss_dtype: torch.dtype | None = None
    inplace_backward: bool = False

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dim: int | None = None,
        from_logits: bool = True,
        loss_dtype: torch.dtype | None = None,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.dim = dim
        self.from_logits = from_logits
        self.loss_dtype = loss_dtype
        self.inplace_backward = inplace_backward

    def forward(
        self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dim=self.dim,
            normalizer=normalizer,
            from_logits=self.from_logits,
            loss_dtype=self.loss_dtype,
            inplace_backward=self.inplace_backward,
        )
