"""Allocates what the compiled operators fill, and calls them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, float64

from softmax_xent import _C
from softmax_xent._options import NONE, Options, accumulator, row_shape

# Pass and Derivative in csrc/core/problem.h.
LOSS, LOSS_AND_GRADIENT, LOSS_AND_GUESS, GRADIENT, GRADIENT_UNLESS_GUESSED = range(5)
OF_LOGITS, OF_TARGET, OF_WEIGHT = range(3)

# Without the Python frames around them.
_forward = torch.ops.softmax_xent.forward.default._op
_backward = torch.ops.softmax_xent.backward.default._op

# Autograd is the callers' business, and its fallback would cost each call a microsecond.
_library = torch.library.Library("softmax_xent", "FRAGMENT")
for _name in ("forward", "backward"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"softmax_xent::{_name}", lambda *_: None, lib=_library)


def before_cuda_call() -> None:
    if _C.CUDA_BUILD is None:
        raise RuntimeError(
            "input is a CUDA tensor, but softmax_xent was built without its CUDA kernels. Put the "
            "CUDA toolkit's nvcc on PATH (or set CUDA_HOME), leave SOFTMAX_XENT_CPU_ONLY unset, "
            "and rebuild from its source folder: pip install --force-reinstall --no-deps ."
        )
    # Raising waits for the GPU, which a capture forbids; the report keeps.
    if _C.has_bad_label() and not torch.cuda.is_current_stream_capturing():
        _C.raise_bad_label(False)


class Recipe(NamedTuple):
    """What the operators need that follows from the input's shape and the options."""

    options: Options
    choices: int  # the digits of csrc/binding/ops.cpp that every pass shares
    loss_shape: tuple[int, ...]  # or empty, for a reduced loss
    state_shape: tuple[int]

    @classmethod
    def of(cls, shape: torch.Size, options: Options) -> "Recipe":
        rows = row_shape(shape, options.dim)
        return cls(
            options,
            options.from_logits << 12 | options.reduction << 16 | options.dim << 20,
            rows if options.reduction == NONE else (),
            (_C.STATE_DOUBLES + 2 * min(math.prod(rows), _C.ROWS_OF_LARGEST_STATE),),
        )


def forward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    recipe: Recipe,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    accumulate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the state that `backward` needs."""
    (_, ignore_index, smoothing, _, _, dtype), choices, loss_shape, state_shape = recipe
    choices |= which_pass | accumulate << 8
    # Of torch's ways to allocate, new_empty_strided is parsed the fastest.
    state = input.new_empty_strided(state_shape, (1,), dtype=float64)
    if loss_shape:
        loss = input.new_empty(loss_shape, dtype=dtype)
    else:
        loss = input.new_empty_strided((), (), dtype=dtype)
    if weight is None and normalizer is None and grad_scale is None:  # None takes time to parse
        _forward(input, target, state, loss, grad, choices, ignore_index, smoothing)
    else:
        extras = _as_kernel_weight(weight, input), normalizer, grad_scale
        _forward(input, target, state, loss, grad, choices, ignore_index, smoothing, *extras)
    return loss, state


def backward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    recipe: Recipe,
    output: Tensor,
    derivative: int = OF_LOGITS,
) -> Tensor:
    """Fills `output`, which has the input's shape, and returns it."""
    (_, ignore_index, smoothing, _, _, _), choices, loss_shape, _ = recipe
    choices |= which_pass | derivative << 4
    if len(loss_shape) >= _C.MAX_STRIDED_RANK:
        upstream = upstream.contiguous()
    extras = () if weight is None else (_as_kernel_weight(weight, input),)
    _backward(input, target, state, upstream, output, choices, ignore_index, smoothing, *extras)
    return output


def gradient(
    derivative: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    recipe: Recipe,
) -> Tensor:
    """A new gradient, with respect to the input, the target or the weight."""
    call = GRADIENT, input, target, weight, upstream, state, recipe
    if derivative != OF_WEIGHT:
        like = input if derivative == OF_LOGITS else target
        return backward(*call, torch.empty_like(like), derivative)
    assert weight is not None
    terms = backward(*call, torch.empty_like(input, dtype=accumulator(input.dtype)), derivative)
    row_axes = [axis for axis in range(input.dim()) if axis != recipe.options.dim]
    return (terms.sum(row_axes) if row_axes else terms).to(weight.dtype)


def _as_kernel_weight(weight: Tensor | None, input: Tensor) -> Tensor | None:
    if weight is None:
        return None
    dtype = accumulator(input.dtype)
    return (weight if weight.dtype is dtype else weight.to(dtype)).contiguous()
