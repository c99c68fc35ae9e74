"""The linear form as an `Op`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.labels import checked_labels
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._cross_entropy.options import SCHEMA, Options
from softmax_xent._linear import reference, skipping, small
from softmax_xent._linear.exponential_passes import ExponentialPasses
from softmax_xent._linear.logit_passes import LogitPasses
from softmax_xent._linear.options import Needs, Operands, Settings, logits_like
from softmax_xent._linear.passes import Passes
from softmax_xent._linear.saved import Saved, prepare
from softmax_xent._linear.sizes import Sizes
from softmax_xent._runtime import storage
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors


def _traced_settings(dtype: torch.dtype, memory_limit: int | None, *options: Any) -> Settings:
    # A traced call must never wait for the GPU, so it does not skip ignored rows.
    return Settings(dtype, memory_limit, False, Options(*options))


def _passes(operands: Operands, settings: Settings, saved: Saved) -> Passes:
    kind = ExponentialPasses if saved.tiling.sizes.own_gemm else LogitPasses
    return kind(operands, settings, saved)


def forward_in_tiles(
    operands: Operands,
    settings: Settings,
    sizes: Sizes,
    passes: Callable[[Operands, Settings, Saved], Passes],
    may_keep: bool,
) -> Forward:
    storage.check(**operands._asdict())

    def run(skips: bool) -> Forward:
        saved = prepare(operands, settings, sizes, skips)
        return passes(operands, settings, saved).forward(may_keep), None, saved

    if skipping.may_guess(sizes):
        guess, results = skipping.NoSkipGuess(operands.target), run(skips=False)
        if guess.was_right(sizes, settings.options.ignore_index):
            return results
        del results  # its buffers are freed before the next are allocated
    return run(sizes.may_skip)


class LinearCrossEntropy(Op[Settings]):
    """The tensors are `Operands`, and the results are the loss and then any stats."""

    name = "linear_cross_entropy"
    tensor_schema = (
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
        "Tensor? sample_weight, Tensor? normalizer"
    )
    options_schema = f"ScalarType dtype, SymInt? memory_limit, {SCHEMA}"
    make_options = staticmethod(_traced_settings)
    takes_labels = True
    gradient_format = torch.contiguous_format

    def forward(
        self, options: Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        operands = Operands(*tensors)
        if small.serves(operands, options):
            loss, held = small.forward(operands, options)
            return [loss], None, [held] if may_keep else []
        sizes = Sizes.of(operands, options, Needs(*needs))
        return forward_in_tiles(operands, options, sizes, _passes, may_keep)

    def backward(
        self,
        options: Settings,
        tensors: Tensors,
        state: Any,
        saved: Saved | list[small.Held] | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        operands = Operands(*tensors)
        if isinstance(saved, list) or (saved is None and small.serves(operands, options)):
            # Backward overwrites the logits, so a second one must make them again.
            held = saved.pop() if saved else small.forward(operands, options)[1]
            return small.backward(operands, options, needs, held, upstreams[0])
        storage.check(**operands._asdict())
        if saved is None:
            sizes = Sizes.of(operands, options, Needs(*needs))
            saved = prepare(operands, options, sizes, sizes.may_skip)
        return _passes(operands, options, saved).backward(*upstreams[:3])

    def fake(self, options: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], options.dtype)
        return cross_entropy_op.fake(options.options, [logits])

    def reference(self, options: Settings, tensors: Tensors) -> Sequence[Tensor]:
        return reference.linear_cross_entropy(options, Operands(*tensors))

    def flatten_options(self, options: Settings) -> Sequence[object]:
        return options.dtype, options.memory_limit, *options.options

    def check_labels(self, options: Settings, tensors: Tensors) -> Tensors:
        target = checked_labels(tensors[3], tensors[1].shape[0], options.options.ignore_index)
        return *tensors[:3], target, *tensors[4:]

    def on_dtensors(self, options: Settings, tensors: Tensors) -> Sequence[Tensor]:
        from softmax_xent._parallel import dtensor  # slow to import

        results: Sequence[Tensor] = dtensor.linear_cross_entropy(options, Operands(*tensors))
        return results


linear_op = LinearCrossEntropy()
