"""`loss_and_grad` as an `Op`: the loss and the gradient in one pass, with no autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softmax_xent._C import Pass
from softmax_xent._cross_entropy import kernels, reference
from softmax_xent._cross_entropy.op import TENSORS, cross_entropy_op
from softmax_xent._cross_entropy.options import NUM_CLASSES, SCHEMA, UNRECORDED, Options
from softmax_xent._runtime import memory
from softmax_xent._runtime.checks import check_flags, check_tensor
from softmax_xent._runtime.op import Forward, Tensors
from softmax_xent._runtime.out_op import OutOp
from softmax_xent._runtime.rows import accumulator

_Options = tuple[bool, Options]  # `accumulate`, and the loss's options


class LossAndGrad(OutOp[_Options]):
    name = "loss_and_grad_out"
    tensor_schema = f"{TENSORS}, Tensor grad_scale, Tensor(a!) out"
    options_schema = f"bool accumulate, {SCHEMA}, {NUM_CLASSES}"
    unrecorded_options = UNRECORDED
    make_options = staticmethod(lambda accumulate, *fields: (accumulate, Options(*fields)))
    takes_labels = True

    def forward(
        self, options: _Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        accumulate, of_loss = options
        input, target, weight, normalizer, sample_weight, grad_scale, out = tensors
        if out is None:
            out = torch.empty_like(input)
        else:
            self._check_out_is_apart(accumulate, tensors)
        extras = (
            kernels.NO_EXTRAS
            if sample_weight is None
            else kernels.Extras(sample_weight.contiguous())
        )
        call = input, target, weight, normalizer, of_loss, extras, out, grad_scale, accumulate
        loss, _ = kernels.forward(Pass.LOSS_AND_GRADIENT, *call)
        torch.autograd.graph.increment_version(out)
        return (loss, out), None, None

    def fake(self, options: _Options, tensors: Tensors) -> Sequence[Tensor]:
        return cross_entropy_op.fake(options[1], tensors)

    def reference(self, options: _Options, tensors: Tensors) -> Sequence[Tensor]:
        accumulate, of_loss = options
        input, *others, grad_scale, out = tensors
        dtype = accumulator(input.dtype)

        def scaled_loss(values: Tensor) -> tuple[Tensor, Tensor]:
            (loss,) = reference.cross_entropy(of_loss._replace(loss_dtype=dtype), values, *others)
            return loss.sum() * grad_scale.to(dtype), loss

        grad, loss = torch.func.grad(scaled_loss, has_aux=True)(input.to(dtype))
        if out is None:
            return loss.to(of_loss.loss_dtype), grad.to(input.dtype)
        return loss.to(of_loss.loss_dtype), out.add_(grad) if accumulate else out.copy_(grad)

    def flatten_options(self, options: _Options) -> Sequence[object]:
        return options[0], *cross_entropy_op.flatten_options(options[1])

    def check_labels(self, options: _Options, tensors: Tensors) -> Tensors:
        return cross_entropy_op.check_labels(options[1], tensors)

    def _check_out_is_apart(self, accumulate: bool, tensors: Tensors) -> None:
        input, *others, out = tensors
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("out is an inference tensor, so only inference mode may write to it")
        if memory.may_overlap_itself(out):
            raise RuntimeError("out has several elements at one memory location")
        if memory.may_overlap(out, input) and (accumulate or not memory.is_same_view(out, input)):
            raise RuntimeError("out overlaps input; it may be input itself, unless accumulate=True")
        for name, other in zip(self._names[1:], others, strict=False):
            if other is not None and memory.may_overlap(out, other):
                raise RuntimeError(
                    f"out overlaps {name}, which would be overwritten while it is read"
                )


def check_out(out: Tensor | None, accumulate: bool, input: Tensor) -> None:
    check_flags(accumulate=accumulate)
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs an out to add the gradient to")
        return
    check_tensor("out", out, input)
    if out.shape != input.shape or out.dtype != input.dtype:
        raise RuntimeError(
            f"out must have the shape and dtype of input, {list(input.shape)} and {input.dtype}, "
            f"not {list(out.shape)} and {out.dtype}"
        )


loss_and_grad_op = LossAndGrad()
