"""The `nn.Module` form of `cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.functional import cross_entropy


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """Softmax cross-entropy of logits, as a drop-in for `torch.nn.CrossEntropyLoss`.

    Call it as `loss(input, target)`, with logits of shape (N, C, ...) and labels of shape (N, ...)
    or probabilities in the logits' shape. `cross_entropy` explains every option and error.
    `sample_weight` and `normalizer` change with each batch, so they are keywords of the call.
    """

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
        num_classes: int | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        from_logits: bool = True,
        loss_dtype: torch.dtype | None = None,
        inplace_backward: bool = False,
        return_stats: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.dim = dim
        self.num_classes = num_classes
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.from_logits = from_logits
        self.loss_dtype = loss_dtype
        self.inplace_backward = inplace_backward
        self.return_stats = return_stats

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dim=self.dim,
            num_classes=self.num_classes,
            sample_weight=sample_weight,
            normalizer=normalizer,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            from_logits=self.from_logits,
            loss_dtype=self.loss_dtype,
            inplace_backward=self.inplace_backward,
            return_stats=self.return_stats,
        )
