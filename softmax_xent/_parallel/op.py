"""The `Op`s of losses whose classes are sharded. Their collectives keep them to the eager path."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy import in_place, kernels
from softmax_xent._cross_entropy.linear_checks import Operands
from softmax_xent._cross_entropy.linear_op import LinearCrossEntropy
from softmax_xent._cross_entropy.op import TENSORS, Saved, cross_entropy_op, forward_extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear import main_grad
from softmax_xent._linear.layer import Settings, logits_like
from softmax_xent._log_probs.functional import linear_op_for
from softmax_xent._parallel import agreement
from softmax_xent._runtime import paths
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import accumulator, row_shape
from softmax_xent._runtime.shard import Shard

_Options = tuple[Options, Shard]


class ShardedCrossEntropy(Op[_Options]):
    """Each rank reduces its slice of every row to a record, and the ranks exchange only those."""

    tensor_schema = TENSORS

    def forward(
        self, options: _Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        (of_loss, shard), (input, target, weight, normalizer, sample_weight) = options, tensors
        rows = row_shape(input.shape, of_loss.dim)
        records = input.new_zeros(*rows, _C.SLICE_RECORD_VALUES, dtype=accumulator(input.dtype))
        own_slice = kernels.Extras(
            slice_records=records, first_class=shard.first_class, all_classes=shard.all_classes
        )
        kernels.forward(_C.Pass.LOSS, input, target, weight, None, of_loss, own_slice)
        extras = forward_extras(of_loss, input, sample_weight, needs[4])
        labels = None if target.is_floating_point() else target
        call = input.dtype, labels, weight, normalizer, of_loss, extras
        loss, state = kernels.join_slices(records, shard, shard.all_classes, *call)
        inplace = of_loss.inplace_backward and may_keep
        inplace = inplace and in_place.may_overwrite(input, target, weight, sample_weight)
        return (loss, *extras.stats), state, Saved(None, inplace, extras.bare_loss, own_slice)

    def backward(
        self,
        options: _Options,
        tensors: Tensors,
        state: Any,
        saved: Saved | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        of_loss, shard = options
        saved = saved or self.forward(options, tensors, needs, False)[2]
        grads = list(cross_entropy_op.backward(of_loss, tensors, state, saved, needs, upstreams))
        if grads[2] is not None:  # of the class weights, which every rank has whole
            grads[2] = shard.gather_classes(grads[2])
        return grads

    def reference(self, options: _Options, tensors: Tensors) -> Sequence[Tensor]:
        _refuse_reference()


class _Sharded:
    """A mixin for Ops that exchange their records themselves when their settings have a shard."""

    name = ""

    def reference(self, options: Any, tensors: Tensors) -> Sequence[Tensor]:
        _refuse_reference()


class ShardedLinearCrossEntropy(_Sharded, LinearCrossEntropy):
    pass


@functools.cache
def sharded_form_of(op: Op[Any]) -> Any:
    """Returns the sharded counterpart of a log-probability Op."""
    return type(f"Sharded{type(op).__name__}", (_Sharded, type(op)), {})()


def describe_linear_call(operands: Operands, settings: Settings) -> agreement.Call:
    """Describes this rank's call for the check between ranks. It also raises any error that forward
    would raise on this rank alone."""
    assert settings.shard is not None
    if settings.main_grad_of is not None:
        main_grad.check(settings.main_grad_of)
    if settings.options.gives_log_probs:
        linear_op_for(settings.options).check_limit(settings, (*operands[:4], None))
    else:
        sharded_linear_op.check_limit(settings, operands)
    logits = logits_like(operands.input, operands.linear_weight, settings.dtype)
    return agreement.Call(
        settings.shard, logits, operands.target, operands.weight, settings.options,
        operands.input, settings.skip_ignored, None, operands.sample_weight, operands.normalizer,
        settings.fp8_backward, reduce_input_grad=settings.reduce_input_grad,
    )  # fmt: skip


def for_shard(options: Options, logits: Tensor, shard: Shard | None) -> Options:
    """Returns the options for this rank's logits, whose `num_classes` counts only its own."""
    if shard is None:
        return options
    own = shard.own_classes(logits.shape[options.dim])
    return options._replace(num_classes=own if own < logits.shape[options.dim] else None)


def check_plain(input: Tensor, *others: Tensor | None) -> None:
    if paths.choose(input, (input, *others)) is not paths.EAGER:
        raise NotImplementedError(
            "input and the other tensors must be plain CPU or CUDA tensors, outside torch.func, "
            "forward mode and tracing. A DTensor goes to the functions of softmax_xent itself"
        )


def _refuse_reference() -> NoReturn:
    raise NotImplementedError(
        "a loss over sharded classes has no second or batched derivative; gather the logits first"
    )


sharded_cross_entropy_op = ShardedCrossEntropy()
sharded_linear_op = ShardedLinearCrossEntropy()
