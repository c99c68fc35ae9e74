"""The pointwise losses as one `Op`. Forward writes the gradient for a guessed upstream value."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import Pass
from softmax_xent._pointwise import reference
from softmax_xent._pointwise.options import SCHEMA, Options
from softmax_xent._runtime import guess, kernels, memory, storage
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import MEAN, NONE, SUM, accumulator


class Pointwise(Op[Options]):
    name = "pointwise"
    tensor_schema = "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight"
    options_schema = SCHEMA
    make_options = Options
    kernel_gradients = 1

    def forward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        input, which_pass, guessed, grad, normalizer = tensors[0], Pass.LOSS, None, None, None
        state_shape = (_C.state_doubles(input.numel()),)
        state = input.new_empty_strided(state_shape, (1,), dtype=torch.float64)
        if options.reduction == MEAN and options.ignore_index is not None:
            normalizer = state.new_empty(())
            counting = options._replace(function=_C.Function.COUNT, reduction=SUM)
            _run(counting, Pass.LOSS, (*tensors[:2], None, None), state, loss=normalizer)
        if may_keep and options.reduction != NONE and not any(needs[1:]):
            guessed = guess.reserve(input)
            if (grad := guessed.grad) is not None:
                which_pass = Pass.LOSS_AND_GUESS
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
        if options.reduction == NONE:  # an upstream gradient for each element is one more weight
            storage.check(weight=weight, upstream=upstream)
            if weight is not None:
                upstream = upstream.to(accumulator(input.dtype)) * weight
            options, weight, upstream = options._replace(reduction=SUM), upstream, None
        which_pass = Pass.GRADIENT_UNLESS_GUESSED
        if saved is None or (grad := saved.take()) is None:
            which_pass, grad = Pass.GRADIENT, torch.empty_like(input)
        tensors = input, target, weight, pos_weight
        _run(options, which_pass, tensors, state, upstream=upstream, output=grad)
        return grad, None, None, None

    def fake(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        if options.reduction == NONE:
            return (torch.empty_like(tensors[0], dtype=options.loss_dtype),)
        return (tensors[0].new_empty_strided((), (), dtype=options.loss_dtype),)

    def reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return (reference.pointwise_loss(options, *tensors),)

    def state_size(self, options: Options) -> int:
        return int(options.reduction == MEAN)  # the mean's factor


@functools.lru_cache(maxsize=1024)
def _settings(options: Options) -> _C.Settings:
    return _C.Settings(
        function=options.function,
        reduction=options.reduction,
        margin=options.margin,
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
    if weight is not None or pos_weight is not None:
        storage.check(weight=weight, pos_weight=pos_weight)
        weight, pos_weight = (
            w if w is None else w.expand(input.shape) for w in (weight, pos_weight)
        )
    run: Any = _C.run
    if input.dim() >= _C.MAX_STRIDED_RANK:
        arrays = input, target, weight, pos_weight, loss if options.reduction == NONE else output
        if memory.merged_rank(arrays) >= _C.MAX_STRIDED_RANK:
            run = kernels.run_contiguous
    run(
        _settings(options),
        which_pass,
        input=input,
        target=target,
        weight=weight,
        pos_weight=pos_weight,
        state=state,
        normalizer=normalizer,
        upstream=upstream,
        loss=loss,
        output=output,
    )


pointwise_op = Pointwise()
