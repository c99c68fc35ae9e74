"""The built-in pointwise losses as `Op`s. Forward writes the gradient for a guessed upstream."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import Pass
from softmax_xent._pointwise import passes, reference
from softmax_xent._pointwise.options import FOCAL_SCHEMA, SCHEMA, Options, focal_options
from softmax_xent._runtime import guess
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import MEAN, NONE, SUM


class Pointwise(Op[Options]):
    name = "pointwise"
    tensor_schema = "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight"
    options_schema = SCHEMA
    unrecorded_options: Sequence[str] = "positive_weight", "negative_weight", "gamma"
    make_options: Callable[..., Options] = Options
    kernel_gradients = 1

    def forward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        input, guessed, normalizer = tensors[0], None, None
        state = passes.new_state(input)
        if options.reduction == MEAN and options.ignore_index is not None:
            normalizer = state.new_empty(())
            counting = options._replace(function=_C.Function.COUNT, reduction=SUM)
            _run(counting, Pass.LOSS, (*tensors[:2], None, None), state, loss=normalizer)
        if may_keep and options.reduction != NONE and not any(needs[1:]):
            guessed = guess.reserve(input)
        which_pass, grad = passes.forward_pass(guessed)
        results = self.fake(options, tensors)
        _run(options, which_pass, tensors, state, normalizer, loss=results[0], output=grad)
        return results, state, guessed

    def backward(
        self,
        options: Options,
        tensors: Tensors,
        state: Any,
        saved: guess.Guess | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (input, target, weight, pos_weight), (upstream,) = tensors, upstreams
        if options.reduction == NONE:
            weight, upstream = passes.fold_upstream(upstream, weight, input), None
            options = options._replace(reduction=SUM)
        which_pass, grad = passes.backward_pass(saved, input)
        tensors = input, target, weight, pos_weight
        _run(options, which_pass, tensors, state, upstream=upstream, output=grad)
        return grad, None, None, None

    def fake(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return (passes.new_loss(tensors[0], options.reduction, options.loss_dtype),)

    def reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return (reference.pointwise_loss(options, *tensors),)

    def state_size(self, options: Options) -> int:
        return int(options.reduction == MEAN)  # the mean's factor


class Focal(Pointwise):
    """The focal loss has its own operators, since the shared schema holds only one number."""

    name = "focal"
    options_schema = FOCAL_SCHEMA
    unrecorded_options = "function", "margin", "ignore_index"
    make_options = staticmethod(focal_options)

    def flatten_options(self, options: Options) -> Sequence[Any]:
        return options.reduction, options.loss_dtype, *options[-3:]


@functools.lru_cache(maxsize=1024)
def _settings(options: Options) -> _C.Settings:
    return _C.Settings(
        function=options.function,
        reduction=options.reduction,
        numbers=options[-3:] if options.function == _C.Function.FOCAL else (options.margin,),
        ignored_target=math.nan if options.ignore_index is None else float(options.ignore_index),
    )


def _run(
    options: Options,
    which_pass: int,
    tensors: Tensors,
    state: Tensor,
    normalizer: Tensor | None = None,
    upstream: Tensor | None = None,
    loss: Tensor | None = None,
    output: Tensor | None = None,
) -> None:
    input, target, weight, pos_weight = tensors
    passes.run(
        _settings(options),
        which_pass,
        input=input,
        target=target,
        third=passes.broadcast(pos_weight, input),
        weight=passes.broadcast(weight, input),
        state=state,
        normalizer=normalizer,
        upstream=upstream,
        loss=loss,
        output=output,
    )


pointwise_op, focal_op = Pointwise(), Focal()
