"""PaddlePaddle's softmax_with_cross_entropy."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from softmax_xent import _C, _checks, _kernels, _reference, _routing, _storage, _traced
from softmax_xent._functional import cross_entropy
from softmax_xent._operation import Operation
from softmax_xent._options import IGNORE_NOTHING, NONE, Options, accumulator, row_shape
from softmax_xent._softmax import gradient_through, softmax
from softmax_xent._symbolic import shapes_match


def softmax_with_cross_entropy(
    logits: Tensor,
    label: Tensor,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
) -> Any:
    """The unreduced loss, which keeps the class axis at size 1.

    Args:
        label: Class indices, with the class axis at size 1 or without it; or probabilities.
        soft_label: Whether `label` holds probabilities.
        numeric_stable_mode: Has no effect, since the result is always stable.
        return_softmax: Returns `(loss, softmax)`.
        use_softmax: False if `logits` already holds probabilities.
    """
    _checks.check_tensor("logits", logits, logits)
    _checks.check_tensor("label", label, logits)
    _checks.check_float_dtype("logits", logits.dtype)
    _checks.check_flags(
        soft_label=soft_label,
        numeric_stable_mode=numeric_stable_mode,
        return_softmax=return_softmax,
        use_softmax=use_softmax,
    )
    axis = _checks.class_axis(_checks.as_integer("axis", axis), logits.dim(), "axis")
    ignore_index = -100 if soft_label else _checks.as_integer("ignore_index", ignore_index)
    _checks.check_ignore_index(ignore_index)
    target = _as_target(label, soft_label, logits.shape, axis)
    dtype = logits.dtype
    if _checks.under_autocast(logits.device.type):
        dtype = accumulator(dtype)

    tracing = is_compiling()
    in_one_pass = (
        return_softmax
        and use_softmax
        and _routing.suits_kernels(logits, (logits, target), tracing)
        and logits.dim() <= _C.MAX_STRIDED_RANK
        and logits.shape[axis] > 0
    )
    if in_one_pass:
        loss, probabilities = _loss_and_softmax(tracing, logits, target, axis, ignore_index, dtype)
        return loss.unsqueeze(axis), probabilities
    loss = cross_entropy(
        logits,
        target,
        ignore_index=ignore_index,
        reduction="none",
        dim=axis,
        from_logits=use_softmax,
        loss_dtype=dtype,
    ).unsqueeze(axis)
    if not return_softmax:
        return loss
    return loss, softmax(logits, axis, logits.dtype) if use_softmax else logits.clone()


def _as_target(label: Tensor, soft_label: bool, shape: torch.Size, axis: int) -> Tensor:
    if label.dtype not in (_checks.FLOAT_DTYPES if soft_label else _checks.LABEL_DTYPES):
        kind = "probabilities in floats" if soft_label else "class indices in integers"
        raise TypeError(f"with soft_label={soft_label}, label must hold {kind}, not {label.dtype}")
    expected = (*shape[:axis], shape[axis] if soft_label else 1, *shape[axis + 1 :])
    if shapes_match(label.shape, expected):
        return label if soft_label else label.squeeze(axis)
    if soft_label or not shapes_match(label.shape, row_shape(shape, axis)):
        raise ValueError(
            f"label has shape {list(label.shape)}, but with soft_label={soft_label}, logits of "
            f"shape {list(shape)} and axis {axis} it must have shape {list(expected)}"
        )
    return label


def _options(axis: int, ignore_index: int, dtype: torch.dtype) -> Options:
    return Options(axis, ignore_index, 0.0, NONE, True, dtype)


def _fake(logits: Tensor, target: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    return _traced.fake_results(logits, _options(*fields))[0], torch.empty_like(logits)


def _forward(logits: Tensor, target: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    """The softmax is the logsumexp's gradient, so the pass that gives both gives that instead."""
    _storage.check(logits=logits, label=target)
    if logits.is_cuda:
        _kernels.before_cuda_call()
    options, ignored = _options(*fields)._replace(return_stats=True), None
    if not target.is_floating_point():
        # The kernels would skip an ignored row, whose softmax is still wanted.
        target = target.long()
        ignored = target == options.ignore_index
        target = target.masked_fill(ignored, 0)
        if options.ignore_index == 0:
            options = options._replace(ignore_index=IGNORE_NOTHING)
    recipe, probabilities = _kernels.Recipe.of(logits.shape, options), torch.empty_like(logits)
    ones = logits.new_ones(recipe.loss_shape, dtype=accumulator(logits.dtype))
    extras, of_loss = _kernels.Extras(logsumexp_upstream=ones), torch.zeros((), device="cpu")
    loss, _ = _kernels.forward(
        _kernels.LOSS_AND_GRADIENT,
        logits,
        target,
        None,
        None,
        recipe,
        extras,
        probabilities,
        of_loss,
    )
    return loss if ignored is None else loss.masked_fill_(ignored, 0), probabilities


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = _options(*inputs[2:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(
    ctx: Any, by_reference: bool, of_loss: Tensor | None, of_softmax: Tensor | None
) -> list[Tensor | None]:
    logits, target, probabilities = ctx.saved_tensors
    _storage.check(logits=logits, label=target)
    needs, options = ctx.needs_input_grad[:2], ctx.options
    grads: list[Tensor | None] = [None, None]
    if of_loss is not None and by_reference:
        formula = partial(
            _reference.results, weight=None, normalizer=None, sample_weight=None, options=options
        )
        grads = _reference.gradients(formula, (logits, target), needs, [of_loss])
    elif of_loss is not None:
        no_state = logits.new_empty(0, dtype=torch.float64)
        call = logits, target, None, None, no_state, of_loss, None, None, *options
        grads = [_traced.gradient(index, *call) if needs[index] else None for index in range(2)]
    if of_softmax is not None and needs[0]:
        through = gradient_through(probabilities, of_softmax, options.dim, False, by_reference)
        grads[0] = through if grads[0] is None else grads[0] + through
    return grads


_loss_and_softmax = Operation(
    "loss_and_softmax(Tensor logits, Tensor target, int axis, int ignore_index, ScalarType dtype) "
    "-> (Tensor, Tensor)",
    _forward,
    _save,
    _backward,
    _fake,
)
