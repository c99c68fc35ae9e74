"""The functions that users call, and the choice of the way in."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import _reduction

from softmax_xent import _C, _checks, _eager, _kernels, _reference, _traced
from softmax_xent._options import Options, accumulator

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dim: int | None = None,
    normalizer: float | Tensor | None = None,
    from_logits: bool = True,
    loss_dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.cross_entropy`, whose arguments come first.

    Args:
        dim: The class axis. By default 1, or 0 for a 1-D input.
        normalizer: Replaces the mean's denominator, as a token count across micro-batches does.
        from_logits: False if `input` already holds probabilities.
        loss_dtype: The dtype of the result. By default torch's.
        inplace_backward: Lets backward overwrite `input` with its gradient, where that is safe.
    """
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    target, options = _checks.check_call(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        dim,
        from_logits,
        loss_dtype,
    )
    if normalizer is not None:
        normalizer = _checks.check_normalizer(normalizer, input, options)
    if type(inplace_backward) is not bool:
        raise TypeError(f"inplace_backward must be a bool, not {type(inplace_backward).__name__}")

    tracing = torch.compiler.is_compiling()
    if not _suits_kernels(input, target, weight, normalizer, tracing):
        return _reference.cross_entropy(input, target, weight, normalizer, options)
    if input.dim() > _C.MAX_STRIDED_RANK:
        input, target = input.contiguous(), target.contiguous()
    loss: Tensor
    if tracing:
        loss, _ = _traced.loss(input, target, weight, normalizer, *options)
        return loss
    if input.is_cuda:
        _kernels.before_cuda_call()
    if torch.is_grad_enabled():
        loss = _eager.apply(input, target, weight, normalizer, options, inplace_backward)
    else:
        loss, _ = _kernels.forward(_kernels.LOSS, input, target, weight, normalizer, options)
    return loss


def loss_and_grad(
    input: Tensor,
    target: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    grad_scale: float | Tensor = 1.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    normalizer: float | Tensor | None = None,
    from_logits: bool = True,
    loss_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss of `cross_entropy` and the gradient of `input`, in one pass and with no graph.

    With `reduction="none"` the gradient is that of the rows' sum.

    Args:
        out: Receives the gradient. It may be `input` itself, unless accumulating.
        accumulate: Adds the gradient to `out`.
        grad_scale: Multiplies the gradient before it is rounded.
    """
    with torch.no_grad():
        target, options = _checks.check_call(
            input,
            target,
            weight,
            ignore_index,
            reduction,
            label_smoothing,
            dim,
            from_logits,
            loss_dtype,
        )
        if normalizer is not None:
            normalizer = _checks.check_normalizer(normalizer, input, options)
        if isinstance(grad_scale, Tensor):
            grad_scale = grad_scale.detach()
        scale = _checks.check_number("grad_scale", grad_scale, input)
        _checks.check_out(out, accumulate, input)
        if _suits_kernels(input, target, weight, normalizer, False) and type(out) in _PLAIN_TYPES:
            run = _loss_and_grad_by_kernels
        else:
            run = _loss_and_grad_by_reference
        return run(input, target, weight, normalizer, options, out, scale, accumulate)


def check_labels() -> None:
    """Waits for the GPU, and raises `IndexError` if an earlier call had a label out of range."""
    _C.raise_bad_label(True)


def _suits_kernels(
    input: Tensor, target: Tensor, weight: Tensor | None, normalizer: Tensor | None, tracing: bool
) -> bool:
    if not (input.is_cuda or input.is_cpu) or torch._C._are_functorch_transforms_active():
        return False
    tensors = input, target, weight, normalizer
    if tracing:  # torch.export passes tensors of its own types
        return not any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors)
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return torch.autograd.forward_ad._current_level < 0


# It compares addresses, which a compiled graph does not have. Unlike torch.compiler.disable, this
# does not import the compiler until it is in use.
@_disable_dynamo
def _loss_and_grad_by_kernels(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    out: Tensor | None,
    scale: Tensor,
    accumulate: bool,
) -> tuple[Tensor, Tensor]:
    if input.is_cuda:
        _kernels.before_cuda_call()
    if out is None:
        out = torch.empty_like(input)
    else:
        _checks.check_out_is_apart(
            out,
            accumulate,
            input,
            target=target,
            weight=weight,
            normalizer=normalizer,
            grad_scale=scale,
        )
    grad = out
    if input.dim() > _C.MAX_STRIDED_RANK:
        input, target, grad = input.contiguous(), target.contiguous(), out.contiguous()
    loss, _ = _kernels.forward(
        _kernels.LOSS_AND_GRADIENT,
        input,
        target,
        weight,
        normalizer,
        options,
        grad,
        scale,
        accumulate,
    )
    if grad is not out:
        out.copy_(grad)
    torch.autograd.graph.increment_version(out)
    return loss, out


def _loss_and_grad_by_reference(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    out: Tensor | None,
    scale: Tensor,
    accumulate: bool,
) -> tuple[Tensor, Tensor]:
    dtype = accumulator(input.dtype)
    wide = options._replace(loss_dtype=dtype)

    def scaled_loss(values: Tensor) -> tuple[Tensor, Tensor]:
        loss = _reference.cross_entropy(values, target, weight, normalizer, wide)
        return loss.sum() * scale.to(dtype), loss

    grad, loss = torch.func.grad(scaled_loss, has_aux=True)(input.to(dtype))
    if out is None:
        return loss.to(options.loss_dtype), grad.to(input.dtype)
    return loss.to(options.loss_dtype), out.add_(grad) if accumulate else out.copy_(grad)
