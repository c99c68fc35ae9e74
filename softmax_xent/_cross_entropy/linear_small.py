"""Runs a small layer as one GEMM and the loss kernel, without tiles. Such a call is bound by the
host, and the engine would double its time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._C import Pass
from softmax_xent._cross_entropy import kernels
from softmax_xent._linear.cublas import is_safe
from softmax_xent._linear.layer import Settings
from softmax_xent._runtime.op import Gradients, Tensors

# Up to this many multiply-adds, neither ignored rows nor odd sizes cost noticeable time.
_MOST_WORK = 1 << 24
# A GPU passes over this many logits in a few microseconds.
_MOST_GPU_LOGITS = 1 << 21


def serves(settings: Settings, tensors: Tensors) -> bool:
    input, weight, _, target, _, sample_weight, _ = tensors
    if weight.dim() != 2 or not weight.numel() or target.is_floating_point():
        return False
    (classes, hidden), tokens = weight.shape, target.numel()
    is_aligned = input.is_cuda and classes % 8 == hidden % 8 == 0
    gemms = (tokens, hidden, classes), (tokens, classes, hidden), (classes, tokens, hidden)
    may_lose_terms = input.is_cuda and settings.dtype is torch.bfloat16
    return bool(
        tokens * classes <= max(_MOST_WORK // hidden, _MOST_GPU_LOGITS * is_aligned)
        and (not may_lose_terms or all(is_safe(*sizes) for sizes in gemms))
        and classes > 1  # for one class, torch rounds the logit before it adds the bias
        # `multiply` works around a CPU fault at size 1.
        and (input.is_cuda or min(tokens, hidden) > 1)
        and settings.dtype is not torch.float16  # a float16 gradient needs a scale for each row
        and settings.memory_limit is None
        and settings.shard is None
        and not (settings.fp8_backward or settings.padding or settings.grad_dtype)
        and settings.main_grad_of is None
        and sample_weight is None
        and not settings.options.return_stats
    )


def forward(settings: Settings, tensors: Tensors) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Returns the loss, and the logits and the state that backward needs."""
    input, weight, bias = _as_matrices(settings, tensors)
    target, class_weight, _, normalizer = tensors[3:]
    logits = input.new_empty(*target.shape, weight.shape[0])
    out = logits if target.dim() == 1 else logits.view(-1, weight.shape[0])
    # Autocast ignores a GEMM that has `out`. The caller has already chosen the dtype.
    torch.addmm(out if bias is None else bias, input, weight.T, beta=int(bias is not None), out=out)
    call = logits, target, class_weight, normalizer, settings.options
    loss, state = kernels.forward(Pass.LOSS, *call)
    return loss, (logits, state)


def backward(
    settings: Settings, tensors: Tensors, kept: Any, needs: Sequence[bool], upstreams: Tensors
) -> Gradients:
    (logits, state), (input, weight, _) = kept, _as_matrices(settings, tensors)
    call = logits, tensors[3], tensors[4], upstreams[0], state, settings.options, kernels.NO_EXTRAS
    grad = kernels.backward(Pass.GRADIENT, *call, logits)
    grad = grad if grad.dim() == 2 else grad.view(-1, weight.shape[0])
    grads = [
        torch.mm(grad, weight, out=grad.new_empty(0)) if needs[0] else None,
        # A NaN in an ignored row of the input must not reach the weight's gradient. A NaN in any
        # other row still reaches it, through `grad`.
        torch.mm(grad.T, input.nan_to_num(), out=grad.new_empty(0)) if needs[1] else None,
        torch.sum(grad, 0, out=grad.new_empty(0)) if needs[2] else None,
    ]
    for place, (own, like) in enumerate(zip(grads, tensors, strict=False)):
        if own is not None and (own.shape, own.dtype) != (like.shape, like.dtype):
            grads[place] = own.to(like.dtype).view(like.shape)
    return *grads, None, None, None, None


def _as_matrices(settings: Settings, tensors: Tensors) -> Sequence[Any]:
    input, *others = (
        t if t is None or t.dtype is settings.dtype else t.to(settings.dtype) for t in tensors[:3]
    )
    return input if input.dim() == 2 else input.reshape(-1, input.shape[-1]), *others
