"""The functions on logits that users call."""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import _reduction

from softmax_xent import (
    _C,
    _checks,
    _eager,
    _kernels,
    _one_pass,
    _reference,
    _routing,
    _storage,
    _traced,
)
from softmax_xent._stats import present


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
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    from_logits: bool = True,
    loss_dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Any:
    """A drop-in for `torch.nn.functional.cross_entropy`, whose arguments come first.

    Args:
        dim: The class axis. By default 1, or 0 for a 1-D input.
        sample_weight: A factor on each row's loss. It leaves the mean's denominator alone.
        normalizer: Replaces the mean's denominator, as a token count across micro-batches does.
        logit_scale: Multiplies the logits.
        softcap: Then replaces each logit z by softcap·tanh(z / softcap).
        z_loss: Adds z_loss·logsumexp(z)² to each row's loss.
        from_logits: False if `input` already holds probabilities.
        loss_dtype: The dtype of the result. By default torch's.
        inplace_backward: Lets backward overwrite `input` with its gradient, where that is safe.
        return_stats: Returns `(loss, stats)`, with each row's `logsumexp`, `entropy` and `argmax`.
    """
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    facts = _checks.gather_facts(
        input, target, weight, normalizer,
        ignore_index, reduction, label_smoothing, dim, from_logits, loss_dtype,
        logit_scale, softcap, z_loss, return_stats,
    )  # fmt: skip
    if normalizer is not None:
        normalizer = _checks.check_number("normalizer", normalizer, input)
    if type(inplace_backward) is not bool:
        _checks.check_flags(inplace_backward=inplace_backward)
    tracing = is_compiling()
    tensors = input, target, weight, normalizer, sample_weight
    suits_kernels = _routing.suits_kernels(input, tensors, tracing)
    recipe = _checked_recipe(facts) if suits_kernels and not tracing else None
    options = _checks.check_facts(*facts) if recipe is None else recipe.options
    rank = input.dim()
    if recipe is None or not 1 < rank <= _C.MAX_STRIDED_RANK:
        _storage.check(input=input, target=target, weight=weight)
    if rank == 1:
        target = _checks.target_of_lone_row(target)
    if sample_weight is not None:
        sample_weight = _checks.check_sample_weight(sample_weight, input, options.dim)

    if not suits_kernels:
        if way := _routing.for_dtensors(tensors):
            return present(way.results(input, target, weight, normalizer, sample_weight, options))
        target = _routing.vetted(input, target, options, tracing)
        return present(
            _reference.results(input, target, weight, normalizer, sample_weight, options)
        )
    if rank > _C.MAX_STRIDED_RANK:
        input, target = input.contiguous(), target.contiguous()
    if recipe is None:
        return present(_traced.results(input, target, weight, normalizer, sample_weight, options))
    if input.is_cuda:
        _kernels.before_cuda_call()
    if is_grad_enabled():
        results = _eager.apply(
            input, target, weight, normalizer, sample_weight, (recipe, inplace_backward)
        )
        return present(results) if return_stats else results
    extras = _kernels.NO_EXTRAS
    if sample_weight is not None or return_stats:
        extras = _kernels.Extras.of_forward(input, sample_weight, options, False)
    loss, _ = _kernels.forward(_kernels.LOSS, input, target, weight, normalizer, recipe, extras)
    return present((loss, *extras.results.stats)) if return_stats else loss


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
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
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
            logit_scale, softcap, z_loss, False,
        )  # fmt: skip
        options = _checks.check_facts(*facts)
        _storage.check(input=input, target=target, weight=weight)
        if input.dim() == 1:
            target = _checks.target_of_lone_row(target)
        if sample_weight is not None:
            sample_weight = _checks.check_sample_weight(sample_weight, input, options.dim)
        if normalizer is not None:
            normalizer = _checks.check_number("normalizer", normalizer, input)
        if isinstance(grad_scale, Tensor):
            grad_scale = grad_scale.detach()
        scale = _checks.check_number("grad_scale", grad_scale, input)
        _checks.check_out(out, accumulate, input)
        tracing = is_compiling()
        tensors = input, target, weight, normalizer, sample_weight, out
        if _routing.suits_kernels(input, tensors, tracing):
            run = _traced.one_pass if tracing else _one_pass.by_kernels
        elif way := _routing.for_dtensors(tensors):
            run = way.one_pass
        else:
            run, target = _one_pass.by_reference, _routing.vetted(input, target, options, tracing)
        return run(
            input, target, weight, normalizer, sample_weight, options, out, scale, accumulate
        )


def check_labels() -> None:
    """Waits for the GPU, and raises `IndexError` if an earlier call had a label out of range."""
    _C.raise_bad_label(True)


# Working this out again would add 2 to 8% to the step of a tiny batch.
@functools.lru_cache(maxsize=1024)
def _checked_recipe(facts: tuple[Any, ...]) -> _kernels.Recipe:
    (shape, *_), *_ = facts
    return _kernels.Recipe.of(shape, _checks.check_facts(*facts))
