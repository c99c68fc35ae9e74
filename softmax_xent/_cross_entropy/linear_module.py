"""The `nn.Module` form of `linear_cross_entropy`."""

import math
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.checks import check_smoothing, check_weight_shape
from softmax_xent._cross_entropy.linear_functional import linear_cross_entropy
from softmax_xent._runtime.torch_private import WeightedLoss


class LinearCrossEntropyLoss(WeightedLoss):
    """A linear layer from `in_features` to `num_classes`, fused with its cross-entropy loss.

    Call it as `loss(input, target)`, with hidden states of shape (..., in_features) and labels of
    shape (...). The layer is `self.linear`. The constructor and the `state_dict` are those of
    `torch.nn.LinearCrossEntropyLoss`. `linear_cross_entropy` explains every option and error.

    The layer may be given a padded weight, such as a tied embedding's. Only `num_classes` count.
    """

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
        fp8_backward: bool = False,
        accumulate_main_grad: bool = False,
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
        self.fp8_backward = fp8_backward
        self.accumulate_main_grad = accumulate_main_grad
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

        linear_weight = by_class(self.linear.weight)
        is_padded = linear_weight.shape[0] > self.num_classes
        return linear_cross_entropy(
            input,
            linear_weight,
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
            fp8_backward=self.fp8_backward,
            num_classes=self.num_classes if is_padded else None,
            accumulate_main_grad=self.accumulate_main_grad,
        )
