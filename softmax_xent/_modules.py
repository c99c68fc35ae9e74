"""The nn.Module forms."""

import math
from typing import Any

import torch
from torch import Tensor

from softmax_xent._checks import check_smoothing, check_weight_shape
from softmax_xent._functional import cross_entropy
from softmax_xent._linear.functional import linear_cross_entropy
from softmax_xent._pointwise.functional import binary_cross_entropy_with_logits, hinge_loss


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """A drop-in for `torch.nn.CrossEntropyLoss`. See `cross_entropy` for the other options."""

    # Pickles name the public path, so that this file is free to move.
    __module__ = "softmax_xent"

    # A pickle from before an option existed falls back to these.
    dim: int | None = None
    from_logits: bool = True
    loss_dtype: torch.dtype | None = None
    inplace_backward: bool = False
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    return_stats: bool = False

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


class LinearCrossEntropyLoss(torch.nn.modules.loss._WeightedLoss):
    """A linear layer and its loss, with the constructor and `state_dict` of torch's module of this
    name. See `linear_cross_entropy` for the options."""

    __module__ = "softmax_xent"

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        loss_dtype: torch.dtype | None = None,
        return_stats: bool = False,
        memory_limit: int | None = None,
        skip_ignored: bool = True,
    ) -> None:
        # torch's constructor checks these two, and leaves the rest to the call.
        if weight is not None:
            check_weight_shape(weight.shape, num_classes)
        check_smoothing(label_smoothing)
        super().__init__(weight, reduction=reduction)
        self.num_classes = num_classes
        self.out_features = out_features
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.options = options
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.loss_dtype = loss_dtype
        self.return_stats = return_stats
        self.memory_limit = memory_limit
        self.skip_ignored = skip_ignored
        outputs = num_classes * math.prod(out_features)
        self.linear = torch.nn.Linear(in_features, outputs, bias, device, dtype)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        sample_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        def by_class(parameter: Tensor) -> Tensor:
            axes = self.num_classes, *self.out_features
            return parameter.unflatten(0, axes) if self.out_features else parameter

        return linear_cross_entropy(
            input,
            by_class(self.linear.weight),
            target,
            linear_bias=None if self.linear.bias is None else by_class(self.linear.bias),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            sample_weight=sample_weight,
            normalizer=normalizer,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            loss_dtype=self.loss_dtype,
            return_stats=self.return_stats,
            memory_limit=self.memory_limit,
            skip_ignored=self.skip_ignored,
        )


class BCEWithLogitsLoss(torch.nn.BCEWithLogitsLoss):
    """A drop-in for torch's module of this name. See `binary_cross_entropy_with_logits`."""

    __module__ = "softmax_xent"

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


class HingeLoss(torch.nn.modules.loss._Loss):
    """See `hinge_loss`."""

    __module__ = "softmax_xent"

    def __init__(self, reduction: str = "mean", *, margin: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.margin = margin

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return hinge_loss(input, target, self.reduction, margin=self.margin)
