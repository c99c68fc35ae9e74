"""Allocates what the compiled operator fills, and calls it."""

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._options import NONE, Options, accumulator

# Pass and Derivative in csrc/core/problem.h.
LOSS, LOSS_AND_GRADIENT, LOSS_AND_GUESS, GRADIENT, GRADIENT_UNLESS_GUESSED = range(5)
OF_LOGITS, OF_TARGET, OF_WEIGHT = range(3)

_run = torch.ops.softmax_xent.run.default._op  # without the Python frame around it

# Autograd is the callers' business, and its fallback would cost each call a microsecond.
_library = torch.library.Library("softmax_xent", "FRAGMENT")
_library.impl("run", torch.library.fallthrough_kernel, "Autograd")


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


def new_loss(input: Tensor, options: Options) -> Tensor:
    if options.reduction != NONE:
        return input.new_empty((), dtype=options.loss_dtype)
    shape = tuple(input.shape)
    dim = options.dim
    return input.new_empty(shape[:dim] + shape[dim + 1 :], dtype=options.loss_dtype)


def forward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    accumulate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the state that `backward` needs."""
    dim, ignore_index, smoothing, reduction, from_logits, _ = options
    if weight is not None:
        weight = _as_kernel_weight(weight, input)
    loss = new_loss(input, options)
    classes = input.shape[dim]
    rows = input.numel() // classes if classes else _C.MAX_PARTIALS
    state = input.new_empty(_C.STATE_DOUBLES + 2 * min(rows, _C.MAX_PARTIALS), dtype=torch.float64)
    _run(
        input, target, weight, normalizer, grad_scale, loss, grad, state,
        which_pass, dim, ignore_index, smoothing, reduction, from_logits, OF_LOGITS, accumulate,
    )  # fmt: skip
    return loss, state


def backward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    options: Options,
    output: Tensor,
    derivative: int = OF_LOGITS,
) -> Tensor:
    """Fills `output`, which has the input's shape, and returns it."""
    dim, ignore_index, smoothing, reduction, from_logits, _ = options
    if weight is not None:
        weight = _as_kernel_weight(weight, input)
    if reduction == NONE and upstream.dim() >= _C.MAX_STRIDED_RANK:
        upstream = upstream.contiguous()
    _run(
        input, target, weight, None, upstream, None, output, state,
        which_pass, dim, ignore_index, smoothing, reduction, from_logits, derivative,
    )  # fmt: skip
    return output


def gradient(
    derivative: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    options: Options,
) -> Tensor:
    """A new gradient, with respect to the input, the target or the weight."""
    call = GRADIENT, input, target, weight, upstream, state, options
    if derivative != OF_WEIGHT:
        like = input if derivative == OF_LOGITS else target
        return backward(*call, torch.empty_like(like), derivative)
    assert weight is not None
    terms = backward(*call, torch.empty_like(input, dtype=accumulator(input.dtype)), derivative)
    row_axes = [axis for axis in range(input.dim()) if axis != options.dim]
    return (terms.sum(row_axes) if row_axes else terms).to(weight.dtype)


def _as_kernel_weight(weight: Tensor, input: Tensor) -> Tensor:
    dtype = accumulator(input.dtype)
    return (weight if weight.dtype is dtype else weight.to(dtype)).contiguous()
