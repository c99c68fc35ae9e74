"""`loss_and_grad`, once its arguments have been checked."""

import torch
from torch import Tensor

from softmax_xent import _C, _checks, _kernels, _reference
from softmax_xent._options import Options, accumulator


def by_kernels(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    sample_weight: Tensor | None,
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
            sample_weight=sample_weight,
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
        _kernels.Recipe.of(input.shape, options),
        _kernels.NO_EXTRAS
        if sample_weight is None
        else _kernels.Extras(sample_weight.contiguous()),
        grad,
        scale,
        accumulate,
    )
    if grad is not out:
        out.copy_(grad)
    torch.autograd.graph.increment_version(out)
    return loss, out


def by_reference(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    sample_weight: Tensor | None,
    options: Options,
    out: Tensor | None,
    scale: Tensor,
    accumulate: bool,
) -> tuple[Tensor, Tensor]:
    dtype = accumulator(input.dtype)
    wide = options._replace(loss_dtype=dtype)

    def scaled_loss(values: Tensor) -> tuple[Tensor, Tensor]:
        (loss,) = _reference.results(values, target, weight, normalizer, sample_weight, wide)
        return loss.sum() * scale.to(dtype), loss

    grad, loss = torch.func.grad(scaled_loss, has_aux=True)(input.to(dtype))
    if out is None:
        return loss.to(options.loss_dtype), grad.to(input.dtype)
    return loss.to(options.loss_dtype), out.add_(grad) if accumulate else out.copy_(grad)
