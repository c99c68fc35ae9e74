"""Cross-entropy as an `Op`. Forward writes the gradient for a guessed upstream value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent._C import Derivative, Pass
from softmax_xent._cross_entropy import in_place, kernels, reference
from softmax_xent._cross_entropy.kernels import NO_EXTRAS, Extras
from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._cross_entropy.options import NUM_CLASSES, SCHEMA, UNRECORDED, Options
from softmax_xent._runtime import guess
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import MEAN, NONE, SUM, accumulator, row_shape

TENSORS = "Tensor input, Tensor target, Tensor? weight, Tensor? normalizer, Tensor? sample_weight"
_ONLY_INPUT = True, False, False, False, False

# The arguments of `kernels.backward`, from its input to its extras.
BackwardCall = tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Options, Extras]


class Saved(NamedTuple):
    """What forward leaves for backward, beside the state."""

    guessed: guess.Guess | None = None
    inplace: bool = False
    bare_loss: Tensor | None = None
    slice: Extras = NO_EXTRAS  # where the logits lie, if they are a slice of the classes


class CrossEntropy(Op[Options]):
    """The results are the loss and then any stats."""

    name = "cross_entropy"
    tensor_schema = TENSORS
    options_schema = f"{SCHEMA}, {NUM_CLASSES}"
    unrecorded_options = UNRECORDED
    make_options = Options
    takes_labels = True

    def forward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        input, target, weight, normalizer, sample_weight = tensors
        if may_keep and needs == _ONLY_INPUT and weight is None and sample_weight is None:
            run, settings, loss_shape, state_shape = kernels.prepare(input.shape, options)
            if options.reduction != NONE and not (options.return_stats or options.inplace_backward):
                # A shortcut for the usual training call. On small inputs the general code below is
                # 10% slower.
                state = input.new_empty_strided(state_shape, (1,), dtype=torch.float64)
                loss = input.new_empty_strided(loss_shape, (), dtype=options.loss_dtype)
                reserved = guess.reserve(input)
                run(
                    settings=settings, which_pass=Pass.LOSS_AND_GUESS, input=input, target=target,
                    normalizer=normalizer, state=state, loss=loss, output=reserved.grad,
                )  # fmt: skip
                return (loss,), state, (run, settings, reserved)
        others = target, weight, sample_weight
        which_pass, saved = plan_forward(options, input, needs[0], may_keep, *others)
        grad, extras = saved.guessed.grad if saved.guessed else None, NO_EXTRAS
        if sample_weight is not None or options.return_stats:
            extras = forward_extras(options, input, sample_weight, needs[4])
        loss, state = kernels.forward(
            which_pass, input, target, weight, normalizer, options, extras, grad
        )
        results = (loss, *extras.stats) if options.return_stats else (loss,)
        return results, state, saved._replace(bare_loss=extras.bare_loss) if any(needs) else None

    def backward(
        self,
        options: Options,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        input, target, weight, _, sample_weight = tensors
        if type(saved) is tuple:  # from the usual training call
            (run, settings, reserved), saved = saved, None
            if (grad := reserved.take()) is not None:
                run(
                    settings=settings, which_pass=Pass.GRADIENT_UNLESS_GUESSED, input=input,
                    target=target, state=state, upstream=upstreams[0], output=grad,
                )  # fmt: skip
                return grad, None, None, None, None
        if saved is None and needs[4]:  # only a forward pass gives the bare loss
            saved = self.forward(options, tensors, (False, *needs[1:]), False)[2]
        saved = saved or Saved()
        bare_loss, extras = saved.bare_loss, saved.slice
        if sample_weight is not None or options.return_stats:
            extras = extras._replace(sample_weight=kernels.contiguous(sample_weight))
            extras = extras.with_upstreams(upstreams[1:])

        upstream = upstreams[0]
        grad = grad_target = grad_weight = grad_sample_weight = None
        # If only the stats have a gradient, avoid the mean's factor, which may be infinite.
        if upstream is None:
            upstream, options = state.new_zeros(()), options._replace(reduction=SUM)
        if needs[4]:
            assert bare_loss is not None
            scale = kernels.row_scale(upstream, state, options)
            grad_sample_weight = kernels.sample_weight_gradient(bare_loss, scale)

        call = input, target, weight, upstream, state, options, extras
        if needs[1]:
            grad_target = torch.empty_like(target)
            kernels.backward(Pass.GRADIENT, *call, grad_target, Derivative.TARGET)
        if needs[2]:
            terms = torch.empty_like(target, dtype=accumulator(input.dtype))
            kernels.backward(Pass.GRADIENT, *call, terms, Derivative.WEIGHT_PER_ROW)
            row_axes = [axis for axis in range(input.dim()) if axis != options.dim]
            grad_weight = (terms.sum(row_axes) if row_axes else terms).to(weight.dtype)
        if needs[0]:
            grad = input_gradient(call, saved, upstreams)
        return grad, grad_target, grad_weight, None, grad_sample_weight

    def fake(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        logits = tensors[0]
        rows = row_shape(logits.shape, options.dim)
        loss = logits.new_empty(rows if options.reduction == NONE else (), dtype=options.loss_dtype)
        return loss, *NO_EXTRAS.with_results(logits, rows, False, options.return_stats).stats

    def reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return reference.cross_entropy(options, *tensors)

    def state_size(self, options: Options) -> int:
        return int(options.reduction == MEAN)  # the mean's factor

    def check_labels(self, options: Options, tensors: Tensors) -> Tensors:
        input, target, *others = tensors
        target = checked_labels(target, options.classes_of(input), options.ignore_index)
        return input, target, *others


def plan_forward(
    options: Options, input: Tensor, needs_grad: bool, may_keep: bool, *others: Tensor | None
) -> tuple[int, Saved]:
    """Chooses forward's pass, and where backward will write the gradient. `others` are the other
    tensors that backward reads, which the gradient must not overwrite."""
    inplace = options.inplace_backward and may_keep and in_place.may_overwrite(input, *others)
    if not needs_grad or options.reduction == NONE:
        return Pass.LOSS, Saved(None, inplace)
    # The pass is the same with or without a buffer, so the loss has the same bits either way.
    guessed = guess.reserve(input) if may_keep and not inplace else None
    return Pass.LOSS_AND_GUESS, Saved(guessed, inplace)


def input_gradient(call: BackwardCall, saved: Saved, upstreams: Tensors) -> Tensor:
    if saved.guessed is None or (grad := saved.guessed.take()) is None:
        output = in_place.output_for(call[0], saved.inplace, upstreams)
        return kernels.backward(Pass.GRADIENT, *call, output)
    has_more = call[-1].has_upstreams  # the guess leaves out any gradient through the stats
    return kernels.backward(
        Pass.GRADIENT if has_more else Pass.GRADIENT_UNLESS_GUESSED, *call, grad
    )


def forward_extras(
    options: Options, input: Tensor, sample_weight: Tensor | None, bare_loss: bool
) -> Extras:
    extras = Extras(kernels.contiguous(sample_weight))
    rows = row_shape(input.shape, options.dim)
    return extras.with_results(input, rows, bare_loss, options.return_stats)


cross_entropy_op = CrossEntropy()
