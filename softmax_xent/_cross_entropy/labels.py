"""Reports a label out of range on the reference path, where no loss kernel would see it."""

from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy.kernels import count_labels
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime import kernels, paths, storage
from softmax_xent._runtime.rows import MEAN


def checked_labels(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Returns the target to use. Where no kernel can check it, a bad label only gives a NaN."""
    has_kernels = target.is_cpu or (target.is_cuda and _C.CUDA_BUILD is not None)
    if has_kernels and not target.is_floating_point() and paths.may_call_operator(target):
        target = _vetted_labels(target, classes, ignore_index)
    return target


@torch.library.custom_op("softmax_xent::vetted_labels", mutates_args=())
def _vetted_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Returns a copy of the labels, since a compiler drops an operator whose result is unused."""
    storage.check(["target"], [labels])  # an exported program may call this first
    labels = labels.contiguous()
    logits = labels.new_empty((), dtype=torch.float32).expand(*labels.shape, classes)
    if labels.is_cuda:
        kernels.before_cuda_call(takes_labels=True)
    options = Options(labels.dim(), ignore_index, 0.0, MEAN, True, logits.dtype)
    count_labels(logits, labels, None, None, options)
    return labels.clone()


@_vetted_labels.register_fake
def _(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    return labels.new_empty(labels.shape)


@_vetted_labels.register_vmap
def _(info: Any, axes: tuple[int, ...], labels: Tensor, *rest: int) -> tuple[Tensor, int]:
    return _vetted_labels(labels, *rest), axes[0]
