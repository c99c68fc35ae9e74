"""Log-probabilities and divergences of DTensors. A top-k and a divergence need whole rows, so their
classes are gathered."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.linear_checks import Operands
from softmax_xent._cross_entropy.options import Options
from softmax_xent._distillation import linear_op as linear_divergence
from softmax_xent._distillation.op import distillation_op
from softmax_xent._linear import layer as linear
from softmax_xent._log_probs.functional import linear_op_for, op_for
from softmax_xent._log_probs.linear_op import linear_log_probs_op
from softmax_xent._log_probs.op import Settings, log_probs_op
from softmax_xent._log_probs.top_op import linear_top_log_probs_op, top_log_probs_op
from softmax_xent._parallel import op as sharded
from softmax_xent._parallel.agreement import Call
from softmax_xent._parallel.bad_labels import warning_of_bad_ids
from softmax_xent._parallel.dtensor import (
    Layout,
    layout_of_layer,
    mesh_of,
    split_axes,
    whole,
    with_shard,
)
from softmax_xent._runtime.op import Op, Tensors
from softmax_xent._runtime.rows import MEAN, NONE


@torch.compiler.disable  # type: ignore[untyped-decorator]
def log_probs(settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
    (input, target, temperature), options = tensors, settings.options
    mesh, options = (
        mesh_of(log_probs_op, options, tensors),
        options._replace(inplace_backward=False),
    )
    layout = Layout(mesh, split_axes(input, mesh), input, options)
    logits, target = layout.local(input, range(input.dim())), whole(target)
    temperature = layout.local(temperature, layout.row_axes)
    # The check between ranks expects K ids in the class axis's place.
    described = target.movedim(-1, options.dim) if target.dim() == input.dim() else target
    shard = layout.shard(
        logits.shape[options.dim],
        lambda shard: Call(shard, logits, described, None, options, temperature=temperature),
    )
    op: Op[Settings] = op_for(options)
    op = op if shard is None else sharded.sharded_form_of(op)

    def run(ids: Tensor) -> Sequence[Tensor]:
        own = Settings(sharded.for_shard(options, logits, shard), shard)
        return op.run_eager(own, (logits, ids, temperature))

    return _of_ids(layout, run, target, options.classes_of(input), options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_log_probs(settings: linear.Settings, tensors: Tensors) -> Sequence[Tensor]:
    mesh = mesh_of(linear_log_probs_op, settings.options, tensors)
    layout, layer = layout_of_layer(mesh, tensors[0], tensors[1], tensors[2], settings)
    target, temperature = whole(tensors[3]), layout.local(tensors[4], layout.row_axes)
    operands = Operands(*layer, target, None, None, None)

    def describe(shard: Any) -> Call:
        call = sharded.describe_linear_call(operands, with_shard(settings, layer[1], shard))
        return call._replace(temperature=temperature)

    shard = layout.shard(len(layer[1]), describe)
    op: Op[linear.Settings] = linear_op_for(settings.options)
    op = op if shard is None else sharded.sharded_form_of(op)

    def run(ids: Tensor) -> Sequence[Tensor]:
        return op.run_eager(with_shard(settings, layer[1], shard), (*layer, ids, temperature))

    return _of_ids(layout, run, target, len(tensors[1]) - settings.padding, settings.options)


def _of_ids(
    layout: Layout,
    run: Callable[[Tensor], Sequence[Tensor]],
    target: Tensor,
    classes: int,
    options: Options,
) -> Sequence[Tensor]:
    def on_own_rows(ids: Tensor) -> Sequence[Tensor]:
        return [layout.as_dtensor(result) for result in run(layout.local(ids, layout.row_axes))]

    return warning_of_bad_ids(on_own_rows, target, classes, options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def top_log_probs(settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
    (input, temperature), options, op = tensors, settings.options, top_log_probs_op
    layout = _layout_of_rows(mesh_of(op, options, tensors), input, input, options)
    parts = layout.local(input, range(input.dim())), layout.local(temperature, layout.row_axes)
    return [layout.as_dtensor(result) for result in op.run_eager(settings, parts)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_top_log_probs(settings: linear.Settings, tensors: Tensors) -> Sequence[Tensor]:
    (input, weight, *_), options, op = tensors, settings.options, linear_top_log_probs_op
    logits = linear.logits_like(input, weight, settings.dtype)
    layout = _layout_of_rows(mesh_of(op, options, tensors), input, logits, options)
    parts = [*map(layout.local, tensors, [layout.row_axes, [], [], layout.row_axes])]
    return [layout.as_dtensor(result) for result in op.run_eager(settings, parts)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def distillation_loss(options: Options, tensors: Tensors) -> Sequence[Tensor]:
    input, teacher, mask, normalizer = tensors
    options = options._replace(inplace_backward=False)
    layout = _layout_of_rows(mesh_of(distillation_op, options, tensors), input, input, options)
    logits = [layout.local(each, range(input.dim())) for each in (input, teacher)]
    shared = layout.local(mask, layout.row_axes), _normalizer(layout, options, mask, normalizer)
    return _reduced(layout, distillation_op.run_eager(options, (*logits, *shared)), options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_distillation_loss(
    settings: linear_divergence.Settings, tensors: Tensors
) -> Sequence[Tensor]:
    (input, weight, *_, mask, normalizer), options = tensors, settings.student.options
    logits = linear.logits_like(input, weight, settings.student.dtype)
    op = linear_divergence.linear_distillation_op
    layout = _layout_of_rows(mesh_of(op, options, tensors), input, logits, options)
    rows = layout.row_axes
    parts = [*map(layout.local, tensors[:7], [rows, [], [], rows, [], [], rows])]
    parts.append(_normalizer(layout, options, mask, normalizer))
    return _reduced(layout, op.run_eager(settings, parts), options)


def _layout_of_rows(mesh: Any, input: Tensor, logits: Tensor, options: Options) -> Layout:
    splits = [None if split == options.dim else split for split in split_axes(input, mesh)]
    return Layout(mesh, splits, logits, options)


def _normalizer(
    layout: Layout, options: Options, mask: Tensor | None, normalizer: Tensor | None
) -> Any:
    """Returns the mean's denominator, which counts the rows of all ranks."""
    if normalizer is not None or options.reduction != MEAN:
        return whole(normalizer)
    count = torch.tensor(math.prod(layout.row_shape)) if mask is None else whole(mask).sum()
    return count.double()


def _reduced(layout: Layout, results: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
    loss, *stats = results
    loss = loss if options.reduction == NONE else layout.sum_over_rows(loss)
    return [layout.as_dtensor(result) for result in (loss, *stats)]
