"""A small layer as `F.linear` and the loss kernel, with no tiles. Such a call takes only the host's
time, and a walk over tiles would double that."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from softmax_xent._C import Pass
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import NO_EXTRAS
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._linear.sizes import ALIGNMENT
from softmax_xent._linear.sums import without_nans
from softmax_xent._linear.torch_gemm import is_safe
from softmax_xent._runtime import storage

# Up to this many multiply-adds, neither ignored rows nor odd sizes cost noticeable time.
_MOST_WORK = 1 << 24
# A GPU passes over this many logits in a few microseconds.
_MOST_GPU_LOGITS = 1 << 21

_AS_IT_IS = nullcontext()


class Held(NamedTuple):
    """What forward leaves for backward. Like a `KeptTile`, it must hold no operand."""

    logits: Tensor
    state: Tensor
    weight_copy: Tensor | None  # in the GEMMs' dtype


def serves(operands: Operands, settings: Settings) -> bool:
    input, weight = operands.input, operands.linear_weight
    if weight.dim() != 2 or input.dim() < 2 or weight.numel() == 0:
        return False
    classes, hidden = weight.shape
    work = input.numel() * classes
    is_small = work <= _MOST_WORK or (
        input.is_cuda
        and work <= _MOST_GPU_LOGITS * hidden
        and classes % ALIGNMENT == hidden % ALIGNMENT == 0
    )
    tokens = input.numel() // hidden
    gemms = (tokens, hidden, classes), (tokens, classes, hidden), (classes, tokens, hidden)
    may_lose_terms = input.is_cuda and settings.dtype is torch.bfloat16
    return (
        is_small
        and (not may_lose_terms or all(is_safe(*sizes) for sizes in gemms))
        and classes > 1  # torch would round a single column before it adds a bias
        and settings.dtype is not torch.float16  # which needs the prescale
        and settings.memory_limit is None
        and settings.shard is None
        and operands.sample_weight is None
        and not settings.options.return_stats
        and not operands.target.is_floating_point()
    )


def forward(operands: Operands, settings: Settings) -> tuple[Tensor, Held]:
    input, weight, bias, target, class_weight, _, normalizer = operands
    storage.check(input=input, linear_weight=weight, linear_bias=bias)
    dtype = settings.dtype
    input, weight = _in(dtype, input), _in(dtype, weight)
    with _without_autocast(input):
        # Unless the input is a matrix, `linear` may round before it adds the bias.
        logits = linear(_as_matrix(input), weight, None if bias is None else _in(dtype, bias))
    if input.dim() > 2:
        logits = logits.view(*input.shape[:-1], weight.shape[0])
    call = logits, target, class_weight, normalizer, settings.options
    loss, state = kernels.forward(Pass.LOSS, *call)
    return loss, Held(logits, state, None if weight is operands.linear_weight else weight)


def backward(
    operands: Operands, settings: Settings, needs: Sequence[bool], held: Held, upstream: Tensor
) -> list[Tensor | None]:
    (logits, state, weight_copy), input = held, operands.input
    weight = operands.linear_weight if weight_copy is None else weight_copy
    storage.check(input=input, linear_weight=weight)
    call = logits, operands.target, operands.weight, upstream, state, settings.options
    grad = _as_matrix(kernels.backward(Pass.GRADIENT, *call, NO_EXTRAS, logits))
    grads: list[Tensor | None] = [None] * len(needs)
    with _without_autocast(input):
        if needs[0]:
            of_input = _in(input.dtype, grad.mm(weight))
            grads[0] = of_input if input.dim() == 2 else of_input.view(input.shape)
        if needs[1]:
            of_weight = grad.T.mm(without_nans(_as_matrix(_in(grad.dtype, input))))
            grads[1] = _in(operands.linear_weight.dtype, of_weight)
        if needs[2] and operands.linear_bias is not None:
            grads[2] = _in(operands.linear_bias.dtype, grad.sum(0))
    return grads


def _without_autocast(input: Tensor) -> AbstractContextManager[object]:
    """The dtype was chosen at the call, and autocast may have been turned on since."""
    kind = "cuda" if input.is_cuda else "cpu"
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _AS_IT_IS


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.flatten(0, -2)


def _in(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
