"""The functions that users call, and the choice of the way in."""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import _reduction

from softmax_xent import _C, _checks, _eager, _kernels, _one_pass, _reference, _traced
from softmax_xent._options import Options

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
    facts = _checks.gather_facts(
        input, target, weight, normalizer,
        ignore_index, reduction, label_smoothing, dim, from_logits, loss_dtype,
    )  # fmt: skip
    if normalizer is not None:
        normalizer = _checks.check_number("normalizer", normalizer, input)
    if type(inplace_backward) is not bool:
        raise TypeError(f"inplace_backward must be a bool, not {type(inplace_backward).__name__}")
    tracing = is_compiling()
    suits_kernels = _suits_kernels(input, target, weight, normalizer, tracing)
    recipe = _checked_recipe(facts) if suits_kernels and not tracing else None
    options = _checks.check_facts(*facts) if recipe is None else recipe.options
    rank = input.dim()
    if rank == 1:
        target = _target_of_lone_row(target)

    if not suits_kernels:
        target = _vetted(input, target, options, tracing)
        return _reference.cross_entropy(input, target, weight, normalizer, options)
    if rank > _C.MAX_STRIDED_RANK:
        input, target = input.contiguous(), target.contiguous()
    loss: Tensor
    if recipe is None:
        for_backward = input.requires_grad and is_grad_enabled()
        loss, _ = _traced.loss(input, target, weight, normalizer, *options, for_backward)
        return loss
    if input.is_cuda:
        _kernels.before_cuda_call()
    if is_grad_enabled():
        loss = _eager.apply(input, target, weight, normalizer, recipe, inplace_backward)
    else:
        loss, _ = _kernels.forward(_kernels.LOSS, input, target, weight, normalizer, recipe)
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
        facts = _checks.gather_facts(
            input, target, weight, normalizer,
            ignore_index, reduction, label_smoothing, dim, from_logits, loss_dtype,
        )  # fmt: skip
        options = _checks.check_facts(*facts)
        if input.dim() == 1:
            target = _target_of_lone_row(target)
        if normalizer is not None:
            normalizer = _checks.check_number("normalizer", normalizer, input)
        if isinstance(grad_scale, Tensor):
            grad_scale = grad_scale.detach()
        scale = _checks.check_number("grad_scale", grad_scale, input)
        _checks.check_out(out, accumulate, input)
        tracing = is_compiling()
        if not (
            _suits_kernels(input, target, weight, normalizer, tracing) and _is_plain(out, tracing)
        ):
            run, target = _one_pass.by_reference, _vetted(input, target, options, tracing)
        else:
            run = _traced.one_pass if tracing else _one_pass.by_kernels
        return run(input, target, weight, normalizer, options, out, scale, accumulate)


def check_labels() -> None:
    """Waits for the GPU, and raises `IndexError` if an earlier call had a label out of range."""
    _C.raise_bad_label(True)


# Working this out again would add 2 to 8% to the step of a tiny batch.
@functools.lru_cache(maxsize=1024)
def _checked_recipe(facts: tuple[Any, ...]) -> _kernels.Recipe:
    (shape, *_), *_ = facts
    return _kernels.Recipe.of(shape, _checks.check_facts(*facts))


def _target_of_lone_row(target: Tensor) -> Tensor:
    """torch takes its label with or without a batch axis."""
    return target if target.is_floating_point() else target.reshape(())


def _is_plain(tensor: Tensor | None, tracing: bool) -> bool:
    # torch.export passes tensors of its own types.
    return type(tensor) in _PLAIN_TYPES or (tracing and not hasattr(tensor, "__tensor_flatten__"))


def _suits_kernels(
    input: Tensor, target: Tensor, weight: Tensor | None, normalizer: Tensor | None, tracing: bool
) -> bool:
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    for tensor in input, target, weight, normalizer:
        if type(tensor) not in _PLAIN_TYPES and not _is_plain(tensor, tracing):
            return False
    return input.is_cuda or input.is_cpu


def _vetted(input: Tensor, target: Tensor, options: Options, tracing: bool) -> Tensor:
    """Has the kernels look at labels that are bound for the reference, wherever they can."""
    has_kernels = input.is_cpu or (input.is_cuda and _C.CUDA_BUILD is not None)
    if target.is_floating_point() or not has_kernels:
        return target
    if _is_plain(target, tracing) or type(target).__torch_dispatch__ is Tensor.__torch_dispatch__:
        target = _traced.vetted_labels(target, input.shape[options.dim], options.ignore_index)
    return target
